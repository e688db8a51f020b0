"""rdma-core's ibv_* examples."""

import re

import pytest

from bench.ports import LOOPBACK

ITERATIONS = 200


def test_devices(fabric, prefix):
    assert re.search(r"any_0\s+[0-9a-f]{16}", fabric.run(prefix / "bin/ibv_devices"))


def test_devinfo(fabric, prefix, link):
    output = fabric.run(prefix / "bin/ibv_devinfo", "-v")
    assert re.search(r"hca_id:\s+any_0", output)
    assert "PORT_ACTIVE" in output
    assert re.search(rf"link_layer:\s+{link}", output, re.IGNORECASE)
    assert "GID[  0]" in output


def ping_pong(fabric, tool, port, size, options):
    command = [tool, "-p", port, "-n", ITERATIONS, "-s", size, *options]
    outputs = fabric.run_pair(command, [*command, LOOPBACK], port)
    # A failed check (-c) does not change the exit status.
    assert "invalid data" not in "".join(outputs)
    fabric.assert_carried(receives=2 * ITERATIONS, receive_bytes=2 * ITERATIONS * size)


@pytest.mark.parametrize("wait", ["poll", "events"])
@pytest.mark.parametrize(("kind", "size"), [("rc", 16384), ("uc", 16384), ("ud", 1024), ("srq", 16384), ("xsrq", 4096)])
def test_pingpong(fabric, prefix, port, kind, size, wait):
    options = ([] if kind == "xsrq" else ["-c"]) + (["-e"] if wait == "events" else [])
    ping_pong(fabric, prefix / f"bin/ibv_{kind}_pingpong", port, size, options)


@pytest.mark.parametrize("kind", ["rc", "uc", "ud", "srq", "xsrq"])
def test_pingpong_on_ethernet(fabric, prefix, port, kind):
    fabric.link = "ethernet"
    options = ["-g", 0] + ([] if kind == "xsrq" else ["-c"])
    ping_pong(fabric, prefix / f"bin/ibv_{kind}_pingpong", port, 1024, options)


@pytest.mark.parametrize("feature", ["--new_send", "--ts", "--dm", "--odp", "--iodp", "--odp --prefetch"])
def test_rc_pingpong_feature(fabric, prefix, port, feature):
    ping_pong(fabric, prefix / "bin/ibv_rc_pingpong", port, 16384, ["-c", *feature.split()])
