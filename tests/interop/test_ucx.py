"""ucx_perftest with a single transport, so that UCX has no other way to its peer."""

import re
from pathlib import Path

import pytest

from bench.ports import LOOPBACK

ITERATIONS = 200

CASES = [
    ("tag_lat", 8),
    ("tag_bw", 4096),
    ("tag_bw", 262144),
    ("ucp_am_lat", 64),
    ("stream_bw", 16384),
    ("ucp_put_bw", 65536),
    ("ucp_get", 65536),
    ("ucp_fadd", 8),
]

STRONGLY_FENCED = {(transport, test) for transport in ("rc_v", "rc_x", "dc_x") for test in ("ucp_put_bw", "ucp_get")}


def ucx_perftest(fabric, prefix, port, transport, test, size, *more):
    fabric.confine_ucx(transport)
    if prefix != Path("/usr") and (transport, test) in STRONGLY_FENCED:
        # The strong fence of UCX 1.22 reads with a key that only its DevX code sets, and is rightly refused.
        fabric.environment["UCX_FENCE_MODE"] = "weak"
    command = [prefix / "bin/ucx_perftest", "-p", port]
    options = ["-t", test, "-s", size, "-n", ITERATIONS, "-w", 10, *more]
    _, output = fabric.run_pair(command, [*command, LOOPBACK, *options], port)
    assert "Final:" in output
    fabric.assert_carried(request_bytes=ITERATIONS * size)


def transports(fabric, prefix, device):
    output = fabric.run(prefix / "bin/ucx_info", "-d")
    return set(re.findall(rf"Transport: (\w+)\n# +Device: {device}:1", output))


def test_ucx_info_lists_the_transports_of_each_nic(fabric, prefix, link):
    verbs = {"rc_verbs", "ud_verbs"}
    assert transports(fabric, prefix, "any_0") == verbs
    fabric.nic = "mlx5"
    assert transports(fabric, prefix, "mlx5_0") == verbs | {"rc_mlx5", "ud_mlx5", "dc_mlx5"}


@pytest.mark.parametrize(("test", "size"), CASES)
@pytest.mark.parametrize("transport", ["rc_v", "ud_v", "rc_x", "dc_x"])
def test_on_infiniband(fabric, prefix, port, transport, test, size):
    ucx_perftest(fabric, prefix, port, transport, test, size)


@pytest.mark.parametrize("transport", ["rc_v", "ud_v", "rc_x", "dc_x", "ud_x"])
def test_on_ethernet(fabric, prefix, port, transport):
    fabric.link = "ethernet"
    ucx_perftest(fabric, prefix, port, transport, "tag_bw", 65536)


@pytest.mark.parametrize("transport", ["rc_v", "ud_v", "rc_x", "dc_x"])
def test_sleeping_on_events(fabric, prefix, port, transport):
    ucx_perftest(fabric, prefix, port, transport, "tag_lat", 8, "-E", "sleep", "-n", 5000)


@pytest.mark.parametrize(("test", "size"), CASES)
def test_srd(fabric, conda, port, test, size):
    ucx_perftest(fabric, conda, port, "srd", test, size)
