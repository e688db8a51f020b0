"""Mooncake's transfer engine and its store, from the PyPI wheel that needs no CUDA."""

import pytest
from ai import Stream, checked_bytes, on_each_card
from ai_verdicts import WITH_A_LOST_RAIL

from bench.ports import free_port


@pytest.fixture(scope="session")
def mooncake(packages):
    packages.debian("libcurl4", "libnuma1")
    return packages.pip("mooncake", "mooncake-transfer-engine-non-cuda==0.3.13.post1")


@pytest.fixture
def start(hosts, mooncake, jobs):
    return lambda job, argument: hosts.start(mooncake / "bin/python", jobs / job, argument, hosts=2, client="mooncake")


@on_each_card
def test_mooncake_engine_writes_and_reads(hosts, start, nic, link):
    hosts.nic, hosts.link = nic, link
    checked = checked_bytes(start("mooncake_engine_job.py", "sizes"))
    assert checked[0] == checked[1] > 0
    hosts.assert_carried(request_bytes=sum(checked.values()))


def test_mooncake_store_keeps_objects_on_another_host(hosts, start, mooncake, port):
    (program,) = mooncake.glob("lib/*/site-packages/mooncake/mooncake_master")
    master = hosts.start(program, f"--rpc_port={port}", f"--metrics_port={free_port()}", "--rpc_thread_num=2", host=0)
    master.wait_for_tcp_listener(port)
    checked = checked_bytes(start("mooncake_store_job.py", port))
    assert checked[0] == checked[1] > 0
    # Host 0's puts and gets cross the fabric. Host 1 gets from its own memory.
    hosts.assert_carried(request_bytes=2 * checked[0])


@pytest.mark.parametrize(
    ("host", "reaction"),
    [(0, "Context mlx5_0 is now inactive"), (1, "Rail paused: peer=host1")],
    ids=["its-own", "its-peers"],
)
def test_mooncake_survives_the_loss_of_a_rail(hosts, start, host, reaction):
    hosts.nic = "mlx5,mlx5"
    hosts.true_failures += WITH_A_LOST_RAIL
    transfer = Stream(hosts, start("mooncake_engine_job.py", "stream"))
    transfer.cut(host, rail=0)
    transfer.wait_for(0, reaction)
    # Each message is written, and then read back.
    hosts.assert_carried(request_bytes=2 * transfer.finish()[0])
