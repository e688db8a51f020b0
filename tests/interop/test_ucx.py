"""ucx_perftest with a single verbs transport, so that UCX has no other way to its peer."""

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


def ucx_perftest(fabric, prefix, port, transport, test, size, *more):
    # rc_verbs sets up its connections over ud_verbs, which UCX adds for that purpose only.
    fabric.environment |= {"UCX_TLS": transport, "UCX_NET_DEVICES": "any_0:1"}
    if prefix != Path("/usr") and (transport, test) == ("rc_v", "ucp_put_bw"):
        # The strong fence of UCX 1.22 reads with a key that only its mlx5 driver sets, and is rightly refused.
        fabric.environment["UCX_FENCE_MODE"] = "weak"
    command = [prefix / "bin/ucx_perftest", "-p", port]
    options = ["-t", test, "-s", size, "-n", ITERATIONS, "-w", 10, *more]
    _, output = fabric.run_pair(command, [*command, LOOPBACK, *options], port)
    assert "Final:" in output
    fabric.assert_carried(request_bytes=ITERATIONS * size)


def test_ucx_info_lists_both_transports(fabric, prefix, link):
    output = fabric.run(prefix / "bin/ucx_info", "-d")
    for expected in ("Transport: rc_verbs", "Transport: ud_verbs", "Device: any_0:1"):
        assert expected in output


@pytest.mark.parametrize(("test", "size"), CASES)
@pytest.mark.parametrize("transport", ["rc_v", "ud_v"])
def test_on_infiniband(fabric, prefix, port, transport, test, size):
    ucx_perftest(fabric, prefix, port, transport, test, size)


@pytest.mark.parametrize("transport", ["rc_v", "ud_v"])
def test_on_ethernet(fabric, prefix, port, transport):
    fabric.link = "ethernet"
    ucx_perftest(fabric, prefix, port, transport, "tag_bw", 65536)


@pytest.mark.parametrize("transport", ["rc_v", "ud_v"])
def test_sleeping_on_events(fabric, prefix, port, transport):
    ucx_perftest(fabric, prefix, port, transport, "tag_lat", 8, "-E", "sleep", "-n", 5000)
