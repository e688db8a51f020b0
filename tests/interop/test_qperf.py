"""qperf's RDMA tests; Debian builds it without XRC. Each runs for a set time and is ended by a signal."""

import re

import pytest

from bench.ports import LOOPBACK

TESTS = [
    *(f"{transport}_{kind}" for transport in ("rc", "uc", "ud") for kind in ("bw", "bi_bw", "lat")),
    *(f"{transport}_rdma_write_{kind}" for transport in ("rc", "uc") for kind in ("bw", "lat", "poll_lat")),
    "rc_rdma_read_bw",
    "rc_rdma_read_lat",
    "rc_compare_swap_mr",
    "rc_fetch_add_mr",
    "ver_rc_compare_swap",
    "ver_rc_fetch_add",
]


@pytest.mark.parametrize("case", [*TESTS, "--cq_poll 1 rc_lat", "--use_cm 1 rc_bw", "--use_cm 1 rc_rdma_read_lat"])
def test_qperf(fabric, port, case):
    fabric.start("qperf", "--listen_port", port).wait_for_tcp_listener(port)
    output = fabric.run("qperf", LOOPBACK, "--listen_port", port, "--time", 1, *case.split())
    assert any(f" {figure} " in output for figure in ("bw", "recv_bw", "latency", "msg_rate"))
    assert not re.search(r"(?m)^(?!anyverbs).*(errors|mismatch)", output)
    fabric.assert_carried(requests=10)
