"""Third-party programs between hosts, with no capability."""

import re
import shlex

import pytest
from cluster import GID_INDEX, converse, slow, slow_case
from test_mpi import LARGEST_MESSAGE_BYTES, PARAMETERS, job  # noqa: F401
from test_watched import assert_clean, watched  # noqa: F401

ITERATIONS = 20


@pytest.mark.parametrize(
    ("kind", "size", "gid"),
    [
        ("rc", 100_000, GID_INDEX["ipv4"]),
        ("rc", 100_000, 0),  # The link-local address.
        slow_case("uc", 16384, GID_INDEX["ipv6"]),
        slow_case("ud", 4096, GID_INDEX["ipv4"]),
        slow_case("srq", 16384, GID_INDEX["ipv6"]),
    ],
)
def test_pingpong(pair, port, kind, size, gid):
    command = [f"ibv_{kind}_pingpong", "-c", "-e", "-g", gid, "-p", port, "-n", ITERATIONS, "-s", size]
    converse(pair, command, [*command, pair[0].address()], port)
    pair[0].fabric.assert_carried(receive_bytes=ITERATIONS * size)


def test_pingpong_with_a_hop_limit_of_one_crosses_a_router(cluster, pair, port):
    for node, other in (pair, reversed(pair)):
        node.host.administer(f"ip route add {other.address()} via {cluster.network.switch.ipv4}")
    cluster.network.switch.administer(
        "cd /proc/sys/net/ipv4; echo 1 >ip_forward; for each in conf/*/send_redirects; do echo 0 >$each; done"
    )
    command = ["ibv_rc_pingpong", "-c", "-g", GID_INDEX["ipv4"], "-p", port, "-n", ITERATIONS]
    converse(pair, command, [*command, pair[0].address()], port)


def test_a_correct_program_is_clean_under_tools_that_watch_memory(pair, watched, port):  # noqa: F811
    assert_clean(*pair, watched, pair[0].address(), port)
    assert pair[0].wire("received") > 0


def test_connecting_where_nobody_listens_is_rejected(pair, port):
    command = ["rping", "-a", pair[0].address(), "-C", 1]
    pair[0].serve(*command, "-s", "-p", port)
    client = pair[1].start(*command, "-c", "-p", port ^ 1)
    client.wait(60)
    assert "RDMA_CM_EVENT_REJECTED, error 8" in client.output


def test_each_listener_of_an_address_gets_its_own_requests(pair, port):
    commands = [["rping", "-V", "-a", pair[0].address(), "-C", 5, "-p", port ^ index] for index in range(3)]
    servers = [pair[0].serve(*command, "-s") for command in commands]
    servers[0].stop()
    for index in (2, 1):
        pair[1].run(*commands[index], "-c")
        servers[index].finish()


@slow
def test_multicast_reaches_every_member_on_every_host(cluster):
    nodes = [cluster.add_node() for _ in range(3)]

    def command(node):
        return ["mckey", "-m", "239.1.2.3", "-b", node.address(), "-C", ITERATIONS, "-S", 1000]

    members = [node.serve(*command(node)) for node in (*nodes, nodes[1])]
    nodes[0].run(*command(nodes[0]), "-s", "-o")
    for member in members:
        assert "data transfers complete" in member.finish()
    nodes[1].fabric.assert_carried(receives=2 * ITERATIONS)


@slow
@pytest.mark.parametrize(
    ("nic", "case"),
    [
        *(("generic", f"ib_{verb}_bw {way}") for verb in ("send", "write", "read", "atomic") for way in ("-b", "-R")),
        ("mlx5", "ib_write_bw -c DC"),
        ("efa", "ib_send_bw -c SRD -s 4096 -x 0"),
    ],
)
def test_perftest(pair, port, nic, case):
    for node in pair:
        node.fabric.nic = nic
    command = [*case.split(), "-F", "-p", port, "-n", 200]
    output = converse(pair, command, [*command, pair[0].address()], None if "-R" in case else port)
    assert re.search(r"^ \d+ +200 ", output, re.MULTILINE)
    pair[1].fabric.assert_carried(requests=200)


def login(node):
    host = node.host
    entering = ["nsenter", f"--target={host.pid}", "--net", "--uts", *host.network.dropping_powers]
    return shlex.join(map(str, [*entering, *node.launcher]))


@pytest.mark.parametrize("transport", ["rc_v", slow_case("ud_v"), slow_case("dc_x")])
def test_open_mpi_on_four_hosts(cluster, job, transport):  # noqa: F811
    nodes = [cluster.add_node() for _ in range(4)]
    head = nodes[0]
    for node in nodes:
        node.fabric.confine_ucx(transport)
    head.fabric.environment["UCX_TLS"] += ",self"
    # Stands in for ssh. mpirun itself stays on the switch, where it may enter any host.
    logins = "".join(f'{node.address()}) exec {login(node)} sh -c "$*" ;;\n' for node in nodes)
    agent = head.fabric.folder / "login"
    agent.write_text(f"#!/bin/sh\nhost=$1\nshift\ncase $host in\n{logins}esac\n")
    agent.chmod(0o755)
    parameters = PARAMETERS | {"pml": "ucx", "osc": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}
    parameters |= {"oob_tcp_if_include": "192.0.2.0/24", "plm_rsh_agent": agent, "plm_rsh_no_tree_spawn": 1}
    head.fabric.environment |= {f"OMPI_MCA_{name}": str(value) for name, value in parameters.items()}
    hosts = ",".join(f"{node.address()}:2" for node in nodes)
    command = ["mpirun", "--allow-run-as-root", "--host", hosts, "--bind-to", "none", "-n", 8, job]
    output = head.spawn(*cluster.network.switch.as_administrator, *command).finish(240)

    for stage in ("point-to-point", "allreduce", "alltoall", "one-sided"):
        assert f"{stage}: correct on 8 ranks" in output
    for node in nodes:
        assert len({process["pid"] for process in node.fabric.counters() if process["requests"]}) == 2
        # In two of the stages, each of its ranks gets the largest message from the six ranks elsewhere.
        assert node.wire("received") >= 2 * 2 * 6 * LARGEST_MESSAGE_BYTES // 4096
