"""Debian's Open MPI over UCX and libfabric, with every other way between the ranks turned off."""

import subprocess
from pathlib import Path

import pytest

LARGEST_MESSAGE_BYTES = 65536 * 8

PARAMETERS = {"btl": "self", "mpi_yield_when_idle": "1", "oob_tcp_if_include": "lo"}


@pytest.fixture(scope="session")
def job(stage):
    program = stage / "mpi_job"
    subprocess.run(["mpicc", "-O1", "-Wall", "-o", program, Path(__file__).with_name("mpi_job.c")], check=True)
    return program


def checked_job(fabric, job, ranks, **parameters):
    fabric.environment |= {f"OMPI_MCA_{name}": value for name, value in (PARAMETERS | parameters).items()}
    output = fabric.start("mpirun", "--host", f"localhost:{ranks}", "--bind-to", "none", "-n", ranks, job).finish(150)
    for stage in ("point-to-point", "allreduce", "alltoall", "one-sided"):
        assert f"{stage}: correct on {ranks} ranks" in output
    assert len({process["pid"] for process in fabric.counters() if process["requests"]}) == ranks
    # Point-to-point and alltoall each move the largest message between every two ranks.
    fabric.assert_carried(request_bytes=2 * ranks * (ranks - 1) * LARGEST_MESSAGE_BYTES)
    return output


def job_over_ucx(fabric, job, transport, ranks):
    fabric.confine_ucx(transport)
    fabric.environment["UCX_TLS"] += ",self"
    # Open MPI otherwise takes UCX only on Mellanox cards.
    return checked_job(fabric, job, ranks, pml="ucx", osc="ucx", pml_ucx_tls="any", pml_ucx_devices="any")


@pytest.mark.parametrize("transport", ["rc_v", "ud_v", "rc_x", "dc_x"])
def test_checked_job(fabric, job, transport):
    job_over_ucx(fabric, job, transport, ranks=8)


@pytest.mark.parametrize("transport", ["rc_x", "dc_x"])
def test_checked_job_over_devx_of_ucx_1_22(fabric, conda, job, transport):
    fabric.environment |= {"LD_LIBRARY_PATH": f"{conda}/lib", "UCX_LOG_LEVEL": "info"}
    assert "Version 1.22" in job_over_ucx(fabric, job, transport, ranks=4)
    fabric.assert_carried(raw_requests=500)


def test_checked_job_over_the_efa_provider_with_reordering(fabric, conda, job):
    fabric.nic = "efa"
    fabric.environment |= {
        "ANYVERBS_REORDER": "1",
        "LD_LIBRARY_PATH": f"{conda}/lib",
        "FI_EFA_ENABLE_SHM_TRANSFER": "0",
        "FI_LOG_LEVEL": "info",
        "FI_LOG_PROV": "core",
    }
    output = checked_job(fabric, job, 4, pml="cm", mtl="ofi", osc="pt2pt", mtl_ofi_provider_include="efa")
    assert "Opened fabric: efa\n" in output
    assert "Using efa provider 2." in output
    assert all(process["raw_requests"] >= process["requests"] for process in fabric.counters())
