"""Our own suites again, with the two sides of each test on two hosts. Their PSNs start just short of the wrap."""

import pytest
from cluster import slow, slow_case

# Every operation, retry and remote error once. The whole suites repeat them for each kind of memory and of posting.
ESSENTIAL = [
    "Reliable/Transfer.*/PostSendOrdinary",
    "Empty.*",
    "Reliable.AtomicWrite",
    "Errors.*",
    "Pinning*",
    "NotReady.*",
    "UnreliableConnection.*",
    "Datagrams.*",
    "Multicast.*",
    "SharedReceives.Serve*",
    "Xrc.OneConnection*",
    "Xrc.QueueMayLive*",
]

CONNECTION_MANAGER = [
    "Connection.*",
    "Datagrams.*",
    "Endpoint.*",
    "Multicast.*",
    "Peer.ThatIsKilledDisconnects",
    "Peer.ThatIsKilledBeside*",
    "Peer.ThatIsStoppedStaysConnected",
]

EFA_ON_ONE_HOST = [
    "Profiles.AllCarry*",  # Only one of its two other devices is on the wire.
    "SrdFaults.WrongQkeyOr*",  # It takes unused queue pair numbers from its own host.
]

SLOW_PATHS = [slow_case("ipv4", 9000), slow_case("ipv6", 1500)]


def run(cluster, pair, suite, tests, family, **settings):
    cluster.run_suite(pair, suite, tests, family, **settings)
    assert pair[0].wire("received") > 0
    assert (pair[0].wire("malformed"), pair[0].wire("bad_icrc")) == (0, 0)


@pytest.mark.parametrize(("family", "mtu"), [("ipv4", 1500), slow_case("ipv6", 9000), *SLOW_PATHS])
def test_essential_verbs(cluster, pair, family):
    run(cluster, pair, "verbs", ":".join(ESSENTIAL), family, time_limit_s=180)


@slow
@pytest.mark.parametrize(("family", "mtu"), [("ipv4", 9000), ("ipv6", 1500)])
def test_all_verbs(cluster, pair, family):
    run(cluster, pair, "verbs", "*", family, time_limit_s=900)


@pytest.mark.parametrize(("family", "mtu"), [("ipv4", 1500), ("ipv6", 9000), *SLOW_PATHS])
def test_connection_manager(cluster, pair, family):
    run(cluster, pair, "cm", ":".join(CONNECTION_MANAGER), family)


@pytest.mark.parametrize(
    ("tests", "family", "mtu"),
    [("Dc.*:MaskedAtomics.*:GpuInitiated.*", "ipv4", 1500), slow_case("*", "ipv4", 9000), slow_case("*", "ipv6", 1500)],
)
def test_mlx5(cluster, pair, tests, family):
    pair[0].fabric.nic = "mlx5"
    run(cluster, pair, "mlx5", tests, family, time_limit_s=300)


@pytest.mark.parametrize(
    ("tests", "mtu"), [("Srd.*:Datagrams.CarryUpTo*", 9000), slow_case("*", 9000), slow_case("*", 1500)]
)
def test_efa(cluster, pair, tests):
    pair[0].fabric.nic = "efa"
    run(cluster, pair, "efa", f"{tests}-{':'.join(EFA_ON_ONE_HOST)}", "ipv4", time_limit_s=300)
