"""fi_pingpong, with its data check, over libfabric's verbs and EFA providers."""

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


def fi_pingpong(fabric, port, provider, endpoint, mode, size):
    command = ["fi_pingpong", "-c", "-p", provider, "-e", endpoint, "-m", mode, "-I", ITERATIONS, "-S", size]
    _, output = fabric.run_pair([*command, "-B", port], [*command, "-P", port, LOOPBACK], port)
    fabric.assert_carried(request_bytes=2 * ITERATIONS * size)
    return output


@pytest.mark.usefixtures("libfabric", "link")
@pytest.mark.parametrize("size", [64, 1 << 20])
@pytest.mark.parametrize(
    ("provider", "endpoint", "mode"),
    [("verbs", "msg", "msg"), ("verbs;ofi_rxm", "rdm", "msg"), ("verbs;ofi_rxm", "rdm", "tagged")],
    ids=["msg", "rdm", "rdm-tagged"],
)
def test_fi_pingpong(fabric, port, provider, endpoint, mode, size):
    # If rxm hears of a disconnection just after an empty poll, it destroys the queue pair with the last completions
    # unread. With its usual 10 ms between looks, a busy machine brings that about.
    fabric.environment["FI_OFI_RXM_CM_PROGRESS_INTERVAL"] = "300000"
    fi_pingpong(fabric, port, provider, endpoint, mode, size)


def efa_pingpong(fabric, port, name, endpoint, mode, size):
    """This fi_pingpong cannot name a fabric. libfabric gives it efa-direct where that will do, and its log tells."""
    fabric.nic = "efa"
    fabric.environment |= {"FI_EFA_ENABLE_SHM_TRANSFER": "0", "FI_LOG_LEVEL": "info", "FI_LOG_PROV": "core"}
    assert f"Opened fabric: {name}\n" in fi_pingpong(fabric, port, "efa", endpoint, mode, size)


# fi_pingpong offers FI_MSG_PREFIX, which the efa fabric of 2.6 mishandles on RDM endpoints. test_mpi.py covers those.
@pytest.mark.parametrize(
    ("name", "endpoint", "size"),
    [("efa", "dgram", 16), ("efa", "dgram", 4000), ("efa-direct", "rdm", 16), ("efa-direct", "rdm", 8192)],
)
@pytest.mark.parametrize("prefix", ["conda"], indirect=True)
@pytest.mark.usefixtures("libfabric")
def test_efa_provider_of_2_6(fabric, port, name, endpoint, size):
    efa_pingpong(fabric, port, name, endpoint, "msg", size)
    fabric.assert_carried(raw_requests=2 * ITERATIONS)


@pytest.mark.parametrize(("mode", "size"), [("msg", 64), ("tagged", 60_000), ("tagged", 4 << 20)])
def test_efa_provider_of_1_17_with_reordering(fabric, port, mode, size):
    fabric.environment["ANYVERBS_REORDER"] = "1"
    efa_pingpong(fabric, port, "efa", "rdm", mode, size)
