"""Debian's Open MPI over UCX, with every other way between the ranks turned off."""

import subprocess
from pathlib import Path

import pytest

RANKS = 8
LARGEST_MESSAGE_BYTES = 65536 * 8

PARAMETERS = {
    "pml": "ucx",
    "osc": "ucx",
    "btl": "self",
    # Open MPI otherwise takes UCX only on Mellanox cards.
    "pml_ucx_tls": "any",
    "pml_ucx_devices": "any",
    "mpi_yield_when_idle": "1",
    "oob_tcp_if_include": "lo",
}


@pytest.fixture(scope="session")
def job(stage):
    program = stage / "mpi_job"
    subprocess.run(["mpicc", "-O1", "-Wall", "-o", program, Path(__file__).with_name("mpi_job.c")], check=True)
    return program


@pytest.mark.parametrize("transport", ["rc_v", "ud_v"])
def test_checked_job(fabric, job, transport):
    fabric.environment |= {f"OMPI_MCA_{name}": value for name, value in PARAMETERS.items()}
    fabric.environment |= {"UCX_TLS": f"{transport},self", "UCX_NET_DEVICES": "any_0:1"}
    output = fabric.start("mpirun", "--host", f"localhost:{RANKS}", "--bind-to", "none", "-n", RANKS, job).finish(150)
    for stage in ("point-to-point", "allreduce", "alltoall", "one-sided"):
        assert f"{stage}: correct on {RANKS} ranks" in output
    assert len({process["pid"] for process in fabric.counters() if process["requests"]}) == RANKS
    # Point-to-point and alltoall each move the largest message between every two ranks.
    fabric.assert_carried(request_bytes=2 * RANKS * (RANKS - 1) * LARGEST_MESSAGE_BYTES)
