"""Open MPI, MPICH and Intel MPI on simulated hosts, each started by its own launcher through `anyverbs ssh`."""

import platform
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
from verdicts import Expected

HOSTS = ["host0", "host1", "host2"]
STAGES = ["point-to-point", "allreduce", "alltoall", "one-sided"]
LARGEST_MESSAGE_BYTES = 65536 * 8
TIME_LIMIT_S = 150
SOURCE = Path(__file__).parents[1] / "mpi_job.c"


class Mpi(NamedTuple):
    """An implementation's build of the job, its launcher, and the variables that activate it."""

    job: Path
    launch: list
    activation: dict


class Setup(NamedTuple):
    """All that a user must give, beside the hosts. docs/recipes-hpc.md has the reasons."""

    mpi: str
    nic: str
    settings: str = ""  # Options of the launcher.
    link: str = "infiniband"


OPEN_MPI_UCX = "--mca pml ucx --mca osc ucx"
MPICH_LIBFABRIC = "-genv MPIR_CVAR_CH4_NETMOD ofi"
SETUPS = {
    "open_mpi-ucx": Setup("open_mpi", "mlx5", OPEN_MPI_UCX),
    "open_mpi-ucx-two_roce_rails": Setup("open_mpi", "mlx5,mlx5", OPEN_MPI_UCX, "ethernet"),
    "open_mpi-libfabric-efa": Setup("open_mpi", "efa", "--mca mtl ofi --mca osc pt2pt"),
    "mpich-ucx": Setup("mpich", "mlx5"),
    "mpich-ucx-two_roce_rails": Setup("mpich", "mlx5,mlx5", link="ethernet"),
    "mpich-ucx-efa": Setup("mpich", "efa"),
    "mpich-libfabric": Setup("mpich", "mlx5", f"{MPICH_LIBFABRIC} -genv FI_PROVIDER verbs -genv UCX_MEM_EVENTS no"),
    "mpich-libfabric-efa": Setup("mpich", "efa", f"{MPICH_LIBFABRIC} -genv FI_EFA_USE_DEVICE_RDMA 0"),
    "intel_mpi": Setup("intel_mpi", "mlx5"),
    "intel_mpi-two_roce_rails": Setup("intel_mpi", "mlx5,mlx5", link="ethernet"),
    "intel_mpi-efa": Setup("intel_mpi", "efa"),
}


def compile_job(job, prefix):
    libraries = prefix / "lib"
    link = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lmpi"]
    subprocess.run(["gcc", "-O1", "-Wall", f"-I{prefix}/include", "-o", job, SOURCE, *link], check=True)
    return job


def hydra(prefix, launcher):
    remote_shell = ["-launcher", "ssh", "-launcher-exec", f"{launcher}-ssh"]
    return [prefix / "bin/mpiexec", *remote_shell, "-hosts", ",".join(HOSTS), "-ppn", 1]


@pytest.fixture(scope="session")
def open_mpi(stage, launcher):
    job = stage / "open_mpi_job"
    subprocess.run(["mpicc", "-O1", "-Wall", "-o", job, SOURCE], check=True)
    return Mpi(job, ["mpirun", "--mca", "plm_rsh_agent", f"{launcher} ssh", "--host", ",".join(HOSTS)], {})


@pytest.fixture(scope="session")
def mpich(packages, stage, launcher):
    prefix = packages.conda("mpich", "mpich=5.0.2", "ucx=1.22", "libfabric=2.6")
    return Mpi(compile_job(stage / "mpich_job", prefix), hydra(prefix, launcher), {})


@pytest.fixture(scope="session")
def intel_mpi(packages, stage, launcher):
    if platform.machine() != "x86_64":
        pytest.skip("Intel MPI is only for x86")
    prefix = packages.pip("intel-mpi", "impi-rt==2021.18.1", "impi-devel==2021.18.1")
    # From Intel's own activation script.
    activation = {"I_MPI_ROOT": str(prefix), "LD_LIBRARY_PATH": f"{prefix}/lib", "FI_PROVIDER_PATH": f"{prefix}/lib"}
    return Mpi(compile_job(stage / "intel_mpi_job", prefix), hydra(prefix, launcher), activation)


@pytest.fixture
def start_job(request, hosts, name):
    setup = SETUPS[name]
    mpi = request.getfixturevalue(setup.mpi)
    hosts.nic, hosts.link = setup.nic, setup.link
    hosts.environment |= mpi.activation
    command = [*mpi.launch, *setup.settings.split(), mpi.job]
    return lambda *arguments: hosts.start(*command, *arguments, host=0, client="mpirun")


@pytest.mark.parametrize("name", SETUPS)
def test_checked_job(hosts, start_job):
    output = start_job().finish(TIME_LIMIT_S)
    assert f"hosts: {' '.join(HOSTS)}\n" in output
    for stage in STAGES:
        assert f"{stage}: correct on {len(HOSTS)} ranks" in output
    assert len({process["pid"] for process in hosts.counters() if process["requests"]}) == len(HOSTS)
    # Point-to-point and alltoall each move the largest message between every two ranks.
    hosts.assert_carried(request_bytes=2 * len(HOSTS) * (len(HOSTS) - 1) * LARGEST_MESSAGE_BYTES)


def failure_under(rule, hosts, start_job):
    """Sets the rule once an endless job has made a whole round, and returns the output of its failure."""
    hosts.true_failures.append(Expected("mpirun", "", "a host is gone"))
    job = start_job("forever")
    job.wait_until(lambda: f"{STAGES[-1]}: correct" in job.output, "make a round", TIME_LIMIT_S)
    hosts.fault("set", rule)
    job.wait(TIME_LIMIT_S)
    assert job.process.returncode != 0
    return job.output


# How each launcher says so. Open MPI and Intel MPI have two ways: they may first miss their daemon, or first their ssh.
DEATH_NOTICES = {
    "open_mpi-ucx": r"ORTE has lost communication with a remote daemon|ORTE was unable to reliably start",
    "mpich-ucx": r"\[mpiexec@host0\] .*process manager error",
    "intel_mpi": r"[Dd]ownstream from host host1|\[mpiexec@host0\] control_cb .*assert \(!closed\) failed",
}


@pytest.mark.parametrize("name", DEATH_NOTICES)
def test_a_job_reports_a_dead_host(hosts, start_job, name):
    assert re.search(DEATH_NOTICES[name], failure_under("host-down host=1", hosts, start_job))


# MPICH gives UCX no error handler, and so waits for ever.
@pytest.mark.heavy
@pytest.mark.parametrize("name", ["open_mpi-ucx", "intel_mpi"])
def test_a_job_reports_a_host_that_is_cut_off(hosts, start_job):
    assert "Transport retry count exceeded" in failure_under("partition host=1", hosts, start_job)
