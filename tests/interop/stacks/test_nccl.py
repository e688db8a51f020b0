"""NCCL's InfiniBand transport, from its PyPI wheel, with host memory."""

import pytest
from ai import TIME_LIMIT_S, Stream, checked_bytes, on_each_card
from ai_verdicts import WITH_A_LOST_RAIL

IN_FLIGHT_BYTES = 4 << 20  # The most that the job's stream has outstanding.


@pytest.fixture
def start(hosts, packages, jobs):
    # The job relies on this version's layout of NCCL's table of functions.
    python = packages.pip("nccl", "nvidia-nccl-cu13==2.30.7") / "bin/python"
    # Without -u, NCCL's messages would wait in the C library's buffer.
    return lambda mode: hosts.start(python, "-u", jobs / "nccl_job.py", mode, hosts=2, client="nccl")


@on_each_card
def test_nccl_sends_each_way(hosts, start, nic, link):
    hosts.nic, hosts.link = nic, link
    job = start("sizes")
    checked = checked_bytes(job)
    assert checked[0] == checked[1] > 0
    assert job.output.count(f"rails: {len(nic.split(','))}\n") == 2
    hosts.assert_carried(request_bytes=sum(checked.values()))


@pytest.fixture
def stream(hosts, start):
    """Returns a function that starts a stream from host 0 to host 1 over two rails, with more NCCL variables."""
    hosts.nic = "mlx5,mlx5"
    hosts.true_failures += WITH_A_LOST_RAIL
    # By default NCCL has the NIC try for half a minute before it gives a rail up. This makes it half a second.
    hosts.environment |= {"NCCL_IB_TIMEOUT": "14", "NCCL_DEBUG": "WARN"}
    # NCCL assumes that it has polled the good rail's completions when it resends, by default 10 ms after an error.
    # A sender that loses its core for that long counts a completion twice, and fails.
    hosts.environment["NCCL_IB_RESILIENCY_PORT_FAILOVER_PROBE_DELAY"] = "500"

    def begin(**variables):
        hosts.environment |= variables
        return Stream(hosts, start("stream"))

    return begin


def assert_survived(hosts, transfer, cuts):
    # A write that arrived just before a cut may lose its acknowledgement. The NIC counts it as failed, while NCCL asks
    # the receiver, and does not send it again.
    hosts.assert_carried(request_bytes=transfer.finish()[1] - cuts * IN_FLIGHT_BYTES, errors=cuts)


@pytest.mark.parametrize("link", ["infiniband", "ethernet"])
def test_nccl_survives_the_loss_of_a_rail(hosts, stream, link):
    hosts.link = link
    transfer = stream(NCCL_IB_RESILIENCY_PORT_FAILOVER="1")
    transfer.cut(host=1, rail=0)
    transfer.wait_for(0, "Device 0 marked as failed")
    assert_survived(hosts, transfer, cuts=1)


@pytest.mark.heavy
def test_nccl_takes_a_mended_rail_back(hosts, stream):
    hosts.environment |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "NET"}
    # NCCL probes the rail every five seconds. On a loaded machine its five tries could end before the rule is lifted.
    hosts.environment["NCCL_IB_RESILIENCY_PORT_RECOVERY_ATTEMPTS_MAX"] = "100"
    transfer = stream(NCCL_IB_RESILIENCY_PORT_FAILOVER="1", NCCL_IB_RESILIENCY_PORT_RECOVERY="1")
    rule = transfer.cut(host=1, rail=0)
    for host in (0, 1):
        transfer.wait_for(host, "Device 0 marked as failed")
    hosts.fault("lift", rule)
    for host in (0, 1):
        transfer.wait_for(host, "Marking device 0 as recovered")
    # From here on the mended rail is the only one.
    transfer.cut(host=1, rail=1)
    transfer.wait_for(0, "Device 1 marked as failed")
    assert_survived(hosts, transfer, cuts=2)


def test_nccl_without_failover_reports_the_loss_of_a_rail(stream):
    transfer = stream()
    transfer.cut(host=1, rail=0)
    transfer.job.wait(TIME_LIMIT_S)
    assert transfer.job.process.returncode == 1
    assert "status=IBV_WC_RETRY_EXC_ERR" in transfer.job.output
    assert "NCCL's test returned" in transfer.job.output
