"""The kernel's Soft-RoCE, in a virtual machine on a tap, as the other end."""

import itertools
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from cluster import GID_INDEX, Node, slow

pytestmark = slow

GUEST = {"ipv4": "192.0.2.100", "ipv6": "2001:db8::100"}
COUNT = 50
PORTS = itertools.count(18000)

# The guest runs the numbered scripts that appear in the folder that it shares with us.
JOB_LOOP = f"""
ip address add {GUEST["ipv6"]}/64 dev eth0 nodad
touch booted
for ((job = 0; ; ++job)); do
    until [[ -e job$job.sh ]]; do sleep 0.1; done
    bash job$job.sh &
done"""


class Guest:
    def __init__(self, machine, folder):
        self.machine = machine
        self.folder = folder
        self.jobs = (f"job{number}" for number in itertools.count())
        self.await_file("booted", 180)

    def await_file(self, name, time_limit_s=90):
        self.machine.wait_until((self.folder / name).exists, f"write {name}", time_limit_s)

    def start(self, command, listening_when=None):
        job = next(self.jobs)
        script = f"timeout 60 {shlex.join(map(str, command))} >{job}.log 2>&1 &\n"
        if listening_when:
            script += f"while kill -0 $! && ! {listening_when}; do sleep 0.1; done; touch {job}.listening\n"
        draft = self.folder / "draft"
        draft.write_text(f"{script}wait $!; echo $? >{job}.draft; mv {job}.draft {job}.status\n")
        draft.rename(self.folder / f"{job}.sh")
        if listening_when:
            self.await_file(f"{job}.listening")
        return job

    def finish(self, job):
        self.await_file(f"{job}.status")
        output = (self.folder / f"{job}.log").read_text()
        assert (self.folder / f"{job}.status").read_text().strip() == "0", output
        return output


@pytest.fixture(scope="module")
def lan(new_cluster):
    """One boot serves every test."""
    kernels = os.environ.get("SOFTROCE_CACHE")
    if not kernels:
        pytest.skip("SOFTROCE_CACHE names no kernel for the virtual machine; ./dev network fetches one")
    with new_cluster(1500) as cluster:
        switch = Node(cluster.network.switch, cluster.new_fabric())
        folder = switch.fabric.folder
        shutil.copy(Path(__file__).parents[2] / "support/softroce-vm", folder)
        shutil.copytree(kernels, folder / "kernels", ignore=shutil.ignore_patterns("lock"))
        for path in folder.rglob("*"):
            os.chown(path, folder.stat().st_uid, folder.stat().st_gid)
        switch.fabric.environment["SOFTROCE_CACHE"] = str(folder / "kernels")
        switch.host.administer("ip tuntap add tap0 mode tap; ip link set tap0 master bridge0 up")
        command = [
            "bash",
            "softroce-vm",
            "--tap",
            "tap0",
            "--addr",
            f"{GUEST['ipv4']}/24",
            "--",
            "bash",
            "-c",
            JOB_LOOP,
        ]
        yield cluster.network.add_host(), Guest(switch.spawn(*switch.host.as_administrator, *command), folder)


@pytest.fixture(params=["client", "server"])
def meet(request, lan, fabric):
    """Runs a tool at both ends, with ours in each role. `words` gets the server's address, the role and a port."""
    host, guest = lan
    node = Node(host, fabric)

    def run(words, family="ipv4", through_cm=False):
        port = next(PORTS)
        if request.param == "server":
            server = node.serve(*words(node.address(family), "server", port), tcp_port=None if through_cm else port)
            output = guest.finish(guest.start(words(node.address(family), "client", port))) + server.finish()
        else:
            table = "rdma resource show cm_id" if through_cm else "ss -ltn"
            job = guest.start(words(GUEST[family], "server", port), f"{table} | grep -q 'LISTEN.*:{port}'")
            output = node.run(*words(GUEST[family], "client", port)) + guest.finish(job)
        assert node.wire("received") > 0 or node.wire("sent") >= COUNT
        assert (node.wire("malformed"), node.wire("bad_icrc")) == (0, 0)
        return output

    return run


def with_address(command):
    return lambda address, role, port: [*command, "-p", port, *([address] if role == "client" else [])]


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_rping(meet, family):
    def words(address, role, port):
        return ["rping", f"-{role[0]}", "-v", "-V", "-a", address, "-p", port, "-C", COUNT, "-S", 3000]

    assert f"ping data: rdma-ping-{COUNT - 1}:" in meet(words, family, through_cm=True)


@pytest.mark.parametrize(("kind", "size"), [("rc", 16384), ("uc", 16384), ("ud", 1024)])
def test_pingpong(meet, kind, size):
    output = meet(with_address([f"ibv_{kind}_pingpong", "-c", "-g", GID_INDEX["ipv4"], "-n", COUNT, "-s", size]))
    assert output.count(f"{COUNT} iters in") == 2
    assert "invalid data" not in output


@pytest.mark.parametrize(
    "case",
    [
        *(f"ib_{verb}_{kind}" for verb in ("send", "write", "read", "atomic") for kind in ("lat", "bw")),
        "ib_atomic_bw -A CMP_AND_SWAP",
        "ib_write_bw -R",
    ],
)
def test_perftest(meet, case):
    # The two devices differ in these defaults, and perftest needs its ends to agree.
    limits = ["-o", 4] if "read" in case or "atomic" in case else ["-I", 0]
    command = [*case.split(), "-F", "-x", GID_INDEX["ipv4"], "-n", COUNT, *limits]
    assert re.search(rf"^ \d+ +{COUNT} ", meet(with_address(command), through_cm="-R" in case), re.MULTILINE)
