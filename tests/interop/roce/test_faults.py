"""Loss, partitions and forged packets."""

import re

import pytest
from cluster import converse, slow, slow_case

MIB = 1 << 20
GIB = 1 << 30
FORGERIES_OF_EACH_KIND = 10


@pytest.mark.parametrize(
    ("size", "percent", "unit", "family", "mtu"),
    [
        (30 * MIB, 1, "packets", "ipv4", 1500),
        (30 * MIB, 3, "bursts", "ipv6", 9000),
        slow_case(10 * GIB, 1, "packets", "ipv4", 9000),
        slow_case(10 * GIB, 1, "bursts", "ipv4", 9000),
        slow_case(GIB, 1, "packets", "ipv6", 1500),
        slow_case(100 * MIB, 10, "packets", "ipv4", 9000),
        slow_case(100 * MIB, 10, "packets", "ipv4", 1500),
        slow_case(100 * MIB, 10, "bursts", "ipv6", 1500),
    ],
    ids=lambda value: f"{value // MIB}MiB" if isinstance(value, int) and value >= MIB else None,
)
def test_traffic_is_intact_under_loss(cluster, pair, size, percent, unit, family):
    for node in pair:
        node.lose(percent)
        if unit == "packets":
            node.send_packets_singly()
    cluster.run_suite(pair, "network", "Traffic.*", family, 1800, bytes=size, qp_timeout=15, patience_seconds=60)
    pair[0].fabric.assert_carried(request_bytes=size)
    assert sum(node.dropped() for node in pair) > 0
    assert pair[0].wire("resent") > 0


# The requester is on the second host.
@pytest.mark.parametrize("deaf", [[0], [1], slow_case([0, 1])], ids=["requests", "replies", "both"])
def test_short_partition_heals(cluster, pair, deaf):
    cut = " && ".join(pair[index].drop_command() for index in deaf)
    heal = " && ".join(pair[index].heal_command() for index in deaf)
    cluster.run_suite(pair, "network", "Partition.ShortOneHeals", cut=cut, heal=heal, qp_timeout=17)
    assert sum(node.dropped() for node in pair) > 0


def test_absent_hosts_hold_up_no_other(cluster, pair):
    cluster.run_suite(pair, "network", "Partition.HostsThatAreNotThere*")
    assert pair[0].wire("overload") == 0


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_dialogues(cluster, pair, family):
    cluster.run_suite(pair, "network", "Dialogue.*", family)
    assert [pair[0].wire(name) for name in ("malformed", "bad_icrc", "no_queue")] == [0, 0, 0]


def test_the_wire_agrees_with_one_host(cluster, pair):
    cluster.run_suite(pair, "network", "Differential.*", time_limit_s=180)


def test_paused_targets_and_truncated_files(cluster, pair):
    cluster.run_suite(pair, "network", "Pauses.*:VanishedMemory.*")


def test_what_a_full_socket_drops_is_counted(cluster, pair):
    cluster.run_suite(pair, "network", "Flood.*")
    assert pair[0].wire("overload") > 0


# The specification lets a timer take up to four times its value, which leaves room for a busy machine.
@pytest.mark.parametrize(
    ("timeout", "retries", "most"), [(16, 2, 4), slow_case(18, 3, 1.1), slow_case(17, 7, 1.1), slow_case(20, 0, 1.1)]
)
def test_long_partition_exceeds_the_retries_on_time(cluster, pair, timeout, retries, most):
    settings = {"cut": pair[0].drop_command(), "qp_timeout": timeout, "qp_retries": retries}
    output = cluster.run_suite(pair, "network", "Partition.LongOne*", **settings)
    promised_s = (retries + 1) * 4.096e-6 * 2**timeout
    assert 0.99 * promised_s <= float(re.search(r"gave up after (\S+) s", output)[1]) <= most * promised_s


# A management datagram's attribute, which names the message, follows 8 + 12 + 8 + 16 bytes of headers.
CM_MESSAGES = {"request": 0x10, "reply": 0x13, "ready": 0x14, "disconnect": 0x15, "disconnected": 0x16}


def first_copy_of(attribute):
    return f"@th,104,24 1 @th,352,16 {attribute} limit rate 1/day burst 1 packets"


@pytest.mark.parametrize("lost", ["request", *(slow_case(name) for name in list(CM_MESSAGES)[1:])])
def test_connection_manager_repeats_a_lost_message(cluster, pair, lost):
    for node in pair:
        node.drop(first_copy_of(CM_MESSAGES[lost]))
    cluster.run_suite(pair, "cm", "Endpoint.ConnectsSendsAndDisconnects", time_limit_s=120, patience_seconds=40)
    assert sum(node.dropped() for node in pair) > 0


@slow
def test_rping_under_loss(pair, port):
    for node in pair:
        node.lose(5)
    command = ["rping", "-V", "-a", pair[0].address(), "-p", port, "-C", 20, "-S", 60000]
    converse(pair, [*command, "-s"], [*command, "-c"])
    pair[0].fabric.assert_carried(request_bytes=2 * 20 * 60000)


FORGERIES = {
    "malformed": ["Stump", "TruncatedHeader", "Oversized"],
    "bad_icrc": ["Corrupt"],
    "out_of_window": ["OutOfWindow"],
    "no_queue": ["NoSuchQueuePair"],
}


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_forged_packets_are_dropped_and_counted(cluster, pair, family):
    for counter, kinds in FORGERIES.items():
        pair[0].fabric.counters_file.unlink(missing_ok=True)
        cluster.run_suite(pair, "network", ":".join(f"Forged.{kind}" for kind in kinds), family)
        expected = dict.fromkeys(FORGERIES, 0) | {counter: FORGERIES_OF_EACH_KIND * len(kinds)}
        assert {name: pair[0].wire(name) for name in FORGERIES} == expected
    counted = ":".join(f"Forged.{kind}" for kinds in FORGERIES.values() for kind in kinds)
    cluster.run_suite(pair, "network", f"Forged.*-{counted}", family)
