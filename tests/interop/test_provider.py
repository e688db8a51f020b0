"""Our libfabric provider under stock tools and both libfabrics, and beside libfabric's own efa provider."""

import os
import shutil
from pathlib import Path

import pytest

from bench.ports import LOOPBACK

ITERATIONS = 20


def use(fabric, nic, prefix):
    """conda-forge ships the library without its tools, so Debian's tools are pointed at it."""
    fabric.nic = nic
    if prefix != Path("/usr"):
        fabric.environment["LD_LIBRARY_PATH"] = f"{prefix}/lib"


def pingpong(fabric, port, provider, endpoint, size, *options):
    command = ["fi_pingpong", "-c", "-p", provider, "-e", endpoint, "-I", ITERATIONS, "-S", size, *options]
    fabric.run_pair([*command, "-B", port], [*command, "-P", port, LOOPBACK], port)
    fabric.assert_carried(request_bytes=2 * ITERATIONS * size)


def test_fi_info_lists_what_each_device_can_do(fabric, prefix):
    use(fabric, "generic,mlx5,efa", prefix)
    assert f"libfabric: {1 if prefix == Path('/usr') else 2}." in fabric.run("fi_info", "--version")
    words = fabric.run("fi_info", "-p", "anyverbs").split("provider: ")
    domains = [entry.split("domain: ")[1].split()[0] for entry in words[1:]]
    # No utility layer comes before them unasked.
    assert domains == ["mlx5_0-rdm", "efa_0-rdm", "any_0-dgrm", "mlx5_0-dgrm", "efa_0-dgrm"]


@pytest.mark.parametrize(
    ("nic", "endpoint", "size"),
    [
        ("efa", "rdm", 8),
        ("efa", "rdm", 8192),
        ("mlx5", "rdm", 8),
        ("mlx5", "rdm", 1 << 20),
        ("generic", "dgram", 8),
        ("efa", "dgram", 4096),
    ],
)
def test_fi_pingpong(fabric, prefix, port, nic, endpoint, size):
    use(fabric, nic, prefix)
    pingpong(fabric, port, "anyverbs", endpoint, size)


def test_rxd_adds_large_tagged_messages(fabric, prefix, port):
    use(fabric, "generic", prefix)
    pingpong(fabric, port, "anyverbs;ofi_rxd", "rdm", 1 << 20, "-m", "tagged")


@pytest.mark.parametrize("provider", ["anyverbs", "efa"])
def test_conformance_under_libfabric_2(fabric, conda, provider):
    use(fabric, "efa", conda)
    if provider == "efa":
        fabric.environment["FABRIC_UNDER_TEST"] = provider
    program = shutil.copy(
        Path(os.environ.get("ANYVERBS_BUILD", "build/release"), "tests/endpoint/fabric-tests"), fabric.folder
    )
    Path(program).chmod(0o755)
    assert "[  PASSED  ]" in fabric.run(program)
    fabric.assert_carried(requests=100)
