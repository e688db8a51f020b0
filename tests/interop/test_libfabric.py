"""fi_pingpong, with its data check, over libfabric's verbs provider."""

from pathlib import Path

import pytest

from bench.ports import LOOPBACK

ITERATIONS = 20


@pytest.fixture
def libfabric(fabric, prefix):
    """conda-forge ships the library without its tools, so Debian's tools are pointed at it."""
    if prefix != Path("/usr"):
        fabric.environment["LD_LIBRARY_PATH"] = f"{prefix}/lib"
        assert "libfabric: 2." in fabric.run("fi_info", "--version")


@pytest.mark.usefixtures("libfabric", "link")
@pytest.mark.parametrize("size", [64, 1 << 20])
@pytest.mark.parametrize(
    ("provider", "endpoint", "mode"),
    [("verbs", "msg", "msg"), ("verbs;ofi_rxm", "rdm", "msg"), ("verbs;ofi_rxm", "rdm", "tagged")],
    ids=["msg", "rdm", "rdm-tagged"],
)
def test_fi_pingpong(fabric, port, provider, endpoint, mode, size):
    command = ["fi_pingpong", "-c", "-p", provider, "-e", endpoint, "-m", mode, "-I", ITERATIONS, "-S", size]
    fabric.run_pair([*command, "-B", port], [*command, "-P", port, LOOPBACK], port)
    fabric.assert_carried(request_bytes=2 * ITERATIONS * size)
