"""librdmacm's examples."""

import pytest

from bench.ports import LOOPBACK

COUNT = 20
SIZE = 1000


@pytest.mark.parametrize(
    ("address", "options"), [(LOOPBACK, []), ("::1", []), (LOOPBACK, ["-q"])], ids=["ipv4", "ipv6", "own-qp"]
)
def test_rping(fabric, prefix, link, port, address, options):
    command = [prefix / "bin/rping", "-V", "-a", address, "-p", port, "-C", COUNT, "-S", SIZE, *options]
    fabric.run_pair([*command, "-s"], [*command, "-c"])
    fabric.assert_carried(request_bytes=2 * COUNT * SIZE)  # The server reads each ping and writes it back.


@pytest.mark.parametrize("options", ["", "-m", "-t 32 -a 14"], ids=["plain", "migrate", "options"])
def test_ucmatose(fabric, prefix, port, options):
    connections = 4
    command = [prefix / "bin/ucmatose", "-p", port, "-c", connections, "-C", COUNT, "-S", SIZE, *options.split()]
    fabric.run_pair([*command, "-b", LOOPBACK], [*command, "-s", LOOPBACK])
    fabric.assert_carried(receive_bytes=2 * connections * COUNT * SIZE)


def test_udaddy(fabric, prefix, link):
    command = [prefix / "bin/udaddy", "-C", COUNT, "-S", SIZE]
    fabric.run_pair([*command, "-b", LOOPBACK], [*command, "-s", LOOPBACK])
    fabric.assert_carried(receive_bytes=2 * COUNT * SIZE)


def test_mckey(fabric, prefix, link):
    command = [prefix / "bin/mckey", "-m", "239.1.2.3", "-b", LOOPBACK, "-C", COUNT, "-S", SIZE]
    receivers = [fabric.start(*command) for _ in range(2)]
    for receiver in receivers:
        receiver.wait_until_asleep()
    fabric.run(*command, "-s", "-o")
    for receiver in receivers:
        assert "data transfers complete" in receiver.finish()
    fabric.assert_carried(receive_bytes=len(receivers) * COUNT * SIZE)


def test_rdma_server_and_client(fabric, prefix, link, port):
    options = ["-s", LOOPBACK, "-p", port]
    fabric.run_pair([prefix / "bin/rdma_server", *options], [prefix / "bin/rdma_client", *options])
    fabric.assert_carried(receives=2)


@pytest.mark.parametrize("transport", ["r", "x"], ids=["rc", "xrc"])
def test_rdma_xserver_and_xclient(fabric, prefix, port, transport):
    options = ["-p", port, "-c", transport]
    fabric.run_pair([prefix / "bin/rdma_xserver", *options], [prefix / "bin/rdma_xclient", "-s", LOOPBACK, *options])
    fabric.assert_carried(receives=1)
