"""A sample of the matrix under --check and under --chaos. `--inspect` does the same for all of it."""

from pathlib import Path

import pytest
import test_fio
import test_libfabric
import test_mpi
import test_perftest
import test_qperf
import test_rdmacm_tools
import test_ucx
import test_verbs_tools

from bench.ports import LOOPBACK

DEBIAN = Path("/usr")

job = test_mpi.job


@pytest.fixture(autouse=True, params=["check", "chaos"])
def inspected(request, fabric):
    fabric.inspect(request.param)


@pytest.mark.parametrize(("kind", "size", "wait"), [("rc", 16384, "events"), ("ud", 1024, "poll")])
def test_pingpong(fabric, port, kind, size, wait):
    test_verbs_tools.test_pingpong(fabric, DEBIAN, port, kind, size, wait)


def test_rping(fabric, port):
    test_rdmacm_tools.test_rping(fabric, DEBIAN, fabric.link, port, LOOPBACK, [])


def test_fio_with_its_data_check(fabric, port):
    test_fio.test_fio(fabric, port, "send")


def test_qperf_with_its_data_check(fabric, port):
    test_qperf.test_qperf(fabric, port, "ver_rc_fetch_add")


def test_perftest_over_dc(fabric, port):
    test_perftest.test_on_mlx5(fabric, port, "ib_write_bw -c DC")


def test_libfabric_over_verbs(fabric, port):
    test_libfabric.fi_pingpong(fabric, port, "verbs", "msg", "msg", 65536)


def test_libfabric_over_efa(fabric, port):
    test_libfabric.efa_pingpong(fabric, port, "efa", "rdm", "tagged", 60_000)


def test_ucx_puts(fabric, port):
    test_ucx.ucx_perftest(fabric, DEBIAN, port, "rc_v", "ucp_put_bw", 65536)


def test_mpi_job(fabric, job):
    test_mpi.job_over_ucx(fabric, job, "rc_v", ranks=3)
