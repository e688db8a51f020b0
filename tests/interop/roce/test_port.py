"""What the NIC takes from its interface, who shares its UDP port, and who may talk to it."""

import re

import pytest
from cluster import GID_INDEX, ROCE_PORT, converse, slow

from bench.hosts import INTERFACE


@pytest.mark.parametrize(("mtu", "active"), [(1500, 1024), (9000, 4096)])
def test_gids_and_mtu_come_from_the_interface(cluster, active):
    node = cluster.add_node()
    output = node.run("ibv_devinfo", "-v")
    assert re.search(r"link_layer:\s+Ethernet", output)
    assert re.search(rf"active_mtu:\s+{active} ", output)
    gids = re.findall(r"GID\[ *\d+\]:\s+(\S+), RoCE v2", output)
    assert gids == ["fe80::1", f"::ffff:{node.address('ipv4')}", node.address("ipv6")]


def test_no_port_is_opened_without_net(cluster, port):
    node = cluster.add_node()
    command = ["ibv_rc_pingpong", "-g", 1, "-p", port]
    with_net, node.options = node.options, ["--link", "ethernet"]
    node.serve(*command, tcp_port=port)
    assert node.udp_sockets() == ""
    node.fabric.programs[-1].stop()
    node.options = with_net
    node.serve(*command, tcp_port=port)
    assert node.holds_roce_port()


@pytest.mark.parametrize("shares", [False, True], ids=["exclusive", "reuseport"])
def test_another_holder_of_the_port_is_explained(cluster, port, shares):
    node = cluster.add_node()
    script = f"""
import signal, socket
holder = socket.socket(type=socket.SOCK_DGRAM)
holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, {shares})
holder.bind(("", {ROCE_PORT}))
signal.pause()"""
    holder = node.spawn(*node.host.as_user, "python3", "-c", script)
    holder.wait_until(node.holds_roce_port, "take the port")
    command = ["ibv_rc_pingpong", "-g", 1, "-p", port]
    refused = node.start(*command)
    refused.wait(20)
    assert refused.process.returncode == 1
    for expected in (str(ROCE_PORT), INTERFACE, "Couldn't create QP"):
        assert expected in refused.output
    holder.stop()
    node.serve(*command, tcp_port=port)


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_processes_share_an_address_and_survive_one_another(cluster, pair, family):
    cluster.run_suite(pair, "network", "SharedAddress.*-*Limit*", family)


@slow
def test_limit_of_processes_on_an_address(cluster, pair):
    assert "127" in cluster.run_suite(pair, "network", "SharedAddress.*Limit*", time_limit_s=180)


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_allow_shuts_out_the_rest(cluster, pair, family):
    pair[0].options += ["--allow", "192.0.2.128/25", "--allow", "2001:db8:1::/48"]
    cluster.run_suite(pair, "network", "Stranger.*", family)
    assert pair[0].wire("not_allowed") > 0


@pytest.mark.parametrize("options", [["--nic", "efa"], ["--allow", "198.51.100.0/24"]], ids=["efa", "allow"])
def test_a_neighbours_options_turn_no_connection_away(cluster, pair, port, options):
    usual, pair[0].options = pair[0].options, [*pair[0].options, *options]
    pair[0].serve("ibv_ud_pingpong", "-g", 0, "-s", 64, "-p", port, tcp_port=port)
    pair[0].options = usual
    command = ["ucmatose", "-c", 100, "-C", 1, "-p", port]
    address = pair[0].address("ipv4")
    assert converse(pair, [*command, "-b", address], [*command, "-s", address]).count("return status 0") == 2


@pytest.mark.parametrize(("family", "block"), [("ipv4", "192.0.2.2/31"), ("ipv6", "2001:db8::2/127")])
def test_allow_admits_its_blocks(pair, port, family, block):
    pair[0].options += ["--allow", "198.51.100.0/24", "--allow", block]
    command = ["rping", "-V", "-a", pair[0].address(family), "-p", port, "-C", 5]
    converse(pair, [*command, "-s"], [*command, "-c"])
    assert pair[0].wire("not_allowed") == 0


CROWD = """
import socket, time
near, far = socket.socketpair()
for _ in range(5):
    socket.send_fds(near, [b"x"], [0] * 200)
print("crowded", flush=True)
time.sleep(2)
"""


def test_a_newcomer_waits_while_the_user_has_too_many_descriptors_in_flight(pair, port):
    command = ["rping", "-a", pair[0].address(), "-C", 1, "-p", port]
    server = pair[0].serve("prlimit", "--nofile=512", *command, "-s")
    crowd = pair[0].spawn("python3", "-c", CROWD)
    crowd.wait_until(lambda: "crowded" in crowd.output, "send its descriptors")
    pair[0].run(*command, "-c")
    server.finish()


def test_port_follows_its_interface(cluster, pair):
    cluster.run_suite(pair, "network", "Interface.*")


def test_each_device_has_the_interface_that_it_is_given(pair, port):
    pair[0].host.administer(f"ip link add rail type veth peer rail netns {pair[1].host.pid}")
    for node in pair:
        node.host.administer(
            f"ip link set rail addrgenmode none up; ip address add fe80::1:{node.host.number}/64 dev rail nodad;"
            f"ip address add 198.51.100.{node.host.number}/24 dev rail"
        )
        node.fabric.nic = "mlx5,mlx5"
        node.options = ["--net", f"{INTERFACE},rail"]
    for node in pair:
        node.host.await_carrier("rail")

    def ping_pong(device):
        command = ["ibv_rc_pingpong", "-c", "-d", device, "-g", GID_INDEX["ipv4"], "-p", port, "-n", 10]
        return converse(pair, command, [*command, pair[0].address()], port)

    assert f"GID ::ffff:{pair[0].address()}" in ping_pong("mlx5_0")
    for node in pair:
        node.drop(f"iifname {INTERFACE}")
    second_address = f"198.51.100.{pair[0].host.number}"
    assert f"GID ::ffff:{second_address}" in ping_pong("mlx5_1")
    rping = ["rping", "-V", "-a", second_address, "-C", 5, "-p", port]
    converse(pair, [*rping, "-s"], [*rping, "-c"])
