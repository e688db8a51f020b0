import os
import select
import subprocess
import sys

import pytest
from harness import PATIENCE, ROOT

SERVER = """
import anyverbs as av
with av.listen("0.0.0.0", 7471) as listener:
    print(flush=True)
    connection = listener.accept()
    while True:
        connection.send(connection.receive())
"""

CLIENT = """
import sys, anyverbs as av
connection = av.connect("host0", 7471)
for line in sys.stdin:
    connection.send(line.encode())
    try:
        print(bytes(connection.receive(timeout=float(line))).decode(), end="", flush=True)
    except TimeoutError:
        print("silence", flush=True)
"""


def test_run_gives_what_each_host_has_printed(anyverbs_cluster):
    cluster = anyverbs_cluster(3, nic="mlx5,efa")
    assert cluster.run(["sh", "-c", "uname -n; ls /sys/class/infiniband"]) == [
        f"host{host}\nefa_0\nmlx5_0\n" for host in range(3)
    ]
    with pytest.raises(subprocess.CalledProcessError):
        cluster.run(["sh", "-c", "exit $ANYVERBS_HOST"])


def test_rules_come_and_go_in_mid_test(anyverbs_cluster):
    cluster = anyverbs_cluster(2)
    server = cluster.start(0, [sys.executable, "-c", SERVER], stdout=subprocess.PIPE)
    server.stdout.readline()
    client = cluster.start(1, [sys.executable, "-c", CLIENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def echo(seconds):
        print(seconds, file=client.stdin, flush=True)
        return client.stdout.readline().strip()

    assert echo(PATIENCE) == str(PATIENCE)
    with cluster.fault("partition host=1") as partition:
        assert echo(0.1) == "silence"
    assert partition.fired
    assert echo(PATIENCE) == "0.1"
    cluster.fault("host-down host=0")
    assert server.wait(PATIENCE) == -9


def test_mistakes_are_explained(anyverbs_cluster):
    with pytest.raises(ValueError, match="from 1 to 254"):
        anyverbs_cluster(0)
    with pytest.raises(ValueError, match="generic, mlx5 or efa"):
        anyverbs_cluster(2, nic="mlx6")
    cluster = anyverbs_cluster(2)
    with pytest.raises(ValueError, match="names host2"):
        cluster.fault("partition host=2")
    with pytest.raises(ValueError, match="hosts 0 to 1"):
        cluster.start(2, ["true"])


def test_a_rule_among_the_options_is_set_once_and_outlasts_every_host(anyverbs_cluster):
    cluster = anyverbs_cluster(2, fault="port-down host=1")
    cluster.start(0, ["true"]).wait(PATIENCE)
    cluster.fault("host-down host=0-1")
    assert cluster.start(1, ["true"]).wait(PATIENCE) == 255
    assert [(fault.rule, fault.fired) for fault in cluster.faults] == [
        ("port-down host=1", 1),
        ("host-down host=0-1", 1),
    ]


def test_closing_ends_what_a_program_has_left_behind(anyverbs_cluster):
    cluster = anyverbs_cluster(1)
    reading, writing = os.pipe()
    assert cluster.start(0, ["sh", "-c", "sleep 600 &"], stdout=writing).wait(PATIENCE) == 0
    os.close(writing)
    cluster.close()
    with os.fdopen(reading) as pipe:
        assert select.select([pipe], [], [], PATIENCE)[0]


@pytest.mark.parametrize("nic", ["generic", "efa"])
def test_three_workers_pull_a_trainers_weights(anyverbs_cluster, nic):
    printed = anyverbs_cluster(4, nic=nic).run([sys.executable, ROOT / "examples/python/weights.py"])
    assert printed == ["3 workers have the weights\n", *["pulled 16 tensors, all correct\n"] * 3]


@pytest.mark.parametrize("nic", ["mlx5", "efa"])
def test_a_kv_cache_arrives_although_a_rail_fails(anyverbs_cluster, nic):
    cluster = anyverbs_cluster(2, nic=f"{nic},{nic}", fault=f"port-down host=0 device={nic}_0 op=write nth=50")
    printed = cluster.run([sys.executable, ROOT / "examples/python/kv_rails.py"])
    assert printed[1] == f"request 7 has its 512 pages, all correct. Rails left: {nic}_1\n"


def test_a_host_that_dies_is_noticed(anyverbs_cluster):
    waiter = """
import anyverbs as av
with av.listen("", 7471, peer_timeout=1) as listener:
    print(flush=True)
    connection = listener.accept()
    try:
        for message in connection:
            print(flush=True)
    except av.DisconnectedError as error:
        print(error.strerror)
"""
    sleeper = "import anyverbs as av; c = av.connect('host0', 7471); c.send(b''); c.receive()"
    cluster = anyverbs_cluster(2)
    server = cluster.start(0, [sys.executable, "-c", waiter], stdout=subprocess.PIPE, text=True)
    server.stdout.readline()
    cluster.start(1, [sys.executable, "-c", sleeper])
    server.stdout.readline()
    cluster.fault("host-down host=1")
    assert server.communicate(timeout=PATIENCE)[0] == "Connection reset by peer\n"
