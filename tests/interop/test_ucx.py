"""ucx_perftest with a single transport, so that UCX has no other way to its peer."""

import os
import re
import subprocess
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

DEVX_CASES = [
    ("tag_lat", 8),
    ("tag_bw", 262144),
    ("ucp_put_lat", 8),
    ("ucp_put_bw", 65536),
    ("ucp_get", 65536),
    ("ucp_add", 4),
    ("ucp_fadd", 8),
    ("ucp_swap", 8),
    ("ucp_cswap", 4),
]


def ucx_perftest(fabric, prefix, port, transport, test, size, *more):
    fabric.confine_ucx(transport)
    if prefix != Path("/usr") and transport == "rc_v" and test in ("ucp_put_bw", "ucp_get"):
        # The strong fence of UCX 1.22 reads with a key that only its DevX code sets, and is rightly refused.
        fabric.environment["UCX_FENCE_MODE"] = "weak"
    command = [prefix / "bin/ucx_perftest", "-p", port]
    options = ["-t", test, "-s", size, "-n", ITERATIONS, "-w", 10, *more]
    _, output = fabric.run_pair(command, [*command, LOOPBACK, *options], port)
    assert "Final:" in output
    fabric.assert_carried(request_bytes=ITERATIONS * size, raw_requests=ITERATIONS if transport.endswith("_x") else 0)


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


@pytest.mark.parametrize("waiting", ["poll", "sleep"])
@pytest.mark.parametrize("transport", ["rc_x", "dc_x"])
@pytest.mark.parametrize("hosts", [(None, None), (0, 1)], ids=["one_host", "two_hosts"])
@pytest.mark.usefixtures("link")
def test_devx(fabric, conda, port, hosts, transport, waiting):
    """One pair of processes runs all the cases. With UCX_IB_MLX5_DEVX=y, UCX cannot fall back to verbs."""
    fabric.confine_ucx(transport)
    cases = [case for case in DEVX_CASES if waiting == "poll" or case[0] != "ucp_put_lat"]  # That one watches memory.
    batch = fabric.folder / "batch"
    # The target of a one-sided test would sleep until its memory changes, which is no event. With -o it only looks.
    # The tool misreads the line after one that ends with such a flag.
    sides = {test: " -o" if waiting == "sleep" and test.startswith("ucp_") else "" for test, _ in cases}
    batch.write_text("".join(f"{test}{sides[test]} -t {test} -s {size}\n" for test, size in cases))
    command = [conda / "bin/ucx_perftest", "-p", port, "-b", batch, "-n", ITERATIONS, "-w", 10, "-E", waiting, "-f"]
    server = fabric.start(*command, host=hosts[0])
    server.wait_for_tcp_listener(port)
    output = fabric.run(*command, LOOPBACK, host=hosts[1])
    server.finish()
    assert re.findall(rf"^ *(\w+) +{ITERATIONS} ", output, re.MULTILINE) == [test for test, _ in cases]
    moved = ITERATIONS * sum(size for _, size in cases)
    fabric.assert_carried(request_bytes=moved, raw_requests=ITERATIONS * len(cases))


@pytest.mark.parametrize("in_completion", ["0", "64"])
@pytest.mark.parametrize("transport", ["rc_x", "dc_x"])
def test_atomics_give_right_values(fabric, conda, transport, in_completion):
    """A result is big-endian in a completion, and in a buffer only if it has 4 bytes."""
    program = fabric.folder / "ucx_atomics"
    include = Path(os.environ["ANYVERBS_CONDA_ENV"]) / "include"
    libraries = [f"-L{conda}/lib", f"-Wl,-rpath,{conda}/lib", "-lucp", "-lucs"]
    source = Path(__file__).with_name("ucx_atomics.c")
    subprocess.run(["cc", "-Wall", f"-I{include}", "-o", program, source, *libraries], check=True)
    fabric.confine_ucx(transport)
    fabric.environment |= {"UCX_ATOMIC_MODE": "device", "UCX_IB_TX_INLINE_RESP": in_completion}
    assert "14 of 14 are right" in fabric.run(program)
    fabric.assert_carried(raw_requests=14)
