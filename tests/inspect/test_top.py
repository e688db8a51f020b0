"""`anyverbs top`, as JSON, into a pipe and in a terminal."""

import contextlib
import fcntl
import json
import os
import re
import resource
import select
import signal
import socket
import struct
import subprocess
import termios
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

PATIENCE_S = 20
ENTER, LEAVE, HOME = b"\x1b[?1049h", b"\x1b[?1049l", b"\x1b[H"


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


@pytest.fixture
def scenes(build):
    return build / "tests/inspect/show-scenes"


@pytest.fixture
def stage(anyverbs, scenes):
    """Starts a scene, which lasts as long as the test and must end well. Gives the pid and qp of each process."""
    started = []

    def start(scene, processes=1, program=scenes, options=(), within=()):
        command = [*within, anyverbs.path, "run", "--quiet", *options, "--", program, f"--gtest_filter=Scene.{scene}"]
        started.append(
            subprocess.Popen(command, env=anyverbs.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        lines = (line.split() for line in started[-1].stdout if line.startswith(b"ready "))
        return [tuple(map(int, next(lines)[1:])) for _ in range(processes)]

    yield start
    for process in started:
        try:
            output = process.communicate(timeout=PATIENCE_S)[0]
        finally:
            process.kill()
        assert process.returncode == 0, output


def snapshot(anyverbs, *options):
    """The processes, by pid."""
    return {process["pid"]: process for process in json.loads(anyverbs.output("top", "--json", *options))["processes"]}


def answering(anyverbs, count):
    """A snapshot in which so many have answered: a busy machine may keep them from it for a second."""

    def attempt():
        found = snapshot(anyverbs)
        return sum(process["status"] == "running" for process in found.values()) == count and found

    return wait_for(attempt)


def socket_name(anyverbs, node):
    return f"\0anyverbs/{os.geteuid()}/{anyverbs.environment['ANYVERBS_FABRIC']}/status/{node}"


def is_stopped(pid):
    return all(") T " in path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat"))


def test_nothing_running_is_an_empty_list(anyverbs):
    assert snapshot(anyverbs) == {}


def test_snapshot_has_states_peers_fill_and_counts(anyverbs, stage):
    ends = stage("Still", 2)
    found = answering(anyverbs, 2)
    for (pid, qp), (peer_pid, peer_qp) in [ends, ends[::-1]]:
        [pair] = found[pid]["queue_pairs"]
        assert (found[pid]["program"], found[pid]["fabric"]) == ("show-scenes", anyverbs.environment["ANYVERBS_FABRIC"])
        assert (pair["qp"], pair["device"], pair["type"], pair["state"]) == (qp, "any_0", "RC", "RTS")
        assert pair["peer"] == {"qp": peer_qp, "pid": peer_pid, "host": None}
    receiver, sender = sorted(found.values(), key=lambda process: process["requests"])
    for process, counts, fill in [(sender, [3, 300, 0, 0], [2, 0, 2, 0]), (receiver, [0, 0, 3, 300], [0, 2, 0, 3])]:
        [pair] = process["queue_pairs"]
        for counted in (process, pair):
            assert [counted[name] for name in ("requests", "request_bytes", "receives", "receive_bytes")] == counts
        assert [pair[name]["used"] for name in ("send_queue", "receive_queue", "send_cq", "receive_cq")] == fill
        assert (pair["send_queue"]["size"], pair["receive_queue"]["size"]) == (64, 64)


def test_devx_queue_pairs_are_shown_with_their_unfinished_entries(anyverbs, stage):
    ends = stage("DevxStill", 2, options=("--nic", "mlx5"))
    found = answering(anyverbs, 2)
    pairs = [pair for pid, qp in ends for pair in found[pid]["queue_pairs"] if pair["qp"] == qp]
    idle, busy = sorted(pairs, key=lambda pair: pair["requests"])
    assert (busy["state"], busy["peer"]["qp"], busy["request_bytes"]) == ("RTS", idle["qp"], 100)
    assert (busy["send_queue"], idle["served_bytes"]) == ({"used": 2, "size": 64}, 100)


def test_retries_and_errors_are_counted(anyverbs, stage):
    [(pid, qp)] = stage("Failed")
    process = answering(anyverbs, 1)[pid]
    assert (process["retries"], process["errors"]) == (2, 1)
    seen = {(pair["qp"] == qp, pair["state"], pair["retries"], pair["errors"]) for pair in process["queue_pairs"]}
    assert seen == {(True, "ERR", 2, 1), (False, "RTS", 0, 0)}


def test_thousands_of_queue_pairs_are_listed_with_their_rates(anyverbs, stage):
    [(pid, qp)] = stage("Crowd")
    pairs = wait_for(lambda: (found := answering(anyverbs, 1)[pid])["per_second"]["requests"] and found)["queue_pairs"]
    assert len({pair["qp"] for pair in pairs}) == 3002
    assert {pair["qp"] for pair in pairs if pair["requests"] or pair["per_second"]["requests"]} == {qp}
    [rates] = [pair["per_second"] for pair in pairs if pair["qp"] == qp]
    assert rates["request_bytes"] == pytest.approx(1000 * rates["requests"], abs=500)
    assert rates["requests"] <= 1000  # It sleeps for a millisecond between two.


@pytest.mark.parametrize("direct_copy", ["no-ptracer", "off"])
def test_target_of_writes_has_a_rate(anyverbs, stage, direct_copy):
    stage("SteadyWrites", 2, options=["--direct-copy", direct_copy])
    [target] = wait_for(lambda: [found for found in snapshot(anyverbs).values() if found.get("served")])
    for counted in (target, *target["queue_pairs"]):
        assert counted["served_bytes"] == pytest.approx(1000 * counted["served"], abs=1000)
        assert (counted["served"] > 0, counted["requests"], counted["receives"]) == (True, 0, 0)
    busy = rf"(?m)^ *{target['pid']} show-scenes .* running +1 +0 +0 +[1-9]\S* +[1-9]\S* +0 +0$"
    wait_for(lambda: re.search(busy, anyverbs.output("top", "--once")))


def test_fabric_includes_its_simulated_hosts(anyverbs, stage):
    fabric = anyverbs.environment["ANYVERBS_FABRIC"].ljust(48, "x")
    anyverbs.environment["ANYVERBS_FABRIC"] = fabric
    hosts = {stage("Failed", options=["--host", name])[0][0]: name for name in ("host0", "host17")}
    hosts[stage("Failed")[0][0]] = None
    found = answering(anyverbs, 3)
    assert {pid: (process["fabric"], process["host"]) for pid, process in found.items()} == {
        pid: (fabric, host) for pid, host in hosts.items()
    }
    assert all(pair["peer"]["pid"] == pid for pid, process in found.items() for pair in process["queue_pairs"])
    text = anyverbs.output("top", "--once")
    assert all(re.search(rf"(?m)^ *{pid} show-scenes +{fabric} +{host or '-'} ", text) for pid, host in hosts.items())


@pytest.mark.parametrize("link", ["infiniband", "ethernet"])
def test_peer_on_a_simulated_host_is_named(anyverbs, stage, link):
    ends = stage("StillOnTwoHosts", 2, options=["--host", "0", "--link", link])
    found = answering(anyverbs, 2)
    assert {process["host"] for process in found.values()} == {"host0", "host1"}
    for (pid, _), (peer_pid, peer_qp) in [ends, ends[::-1]]:
        [pair] = found[pid]["queue_pairs"]
        assert pair["peer"] == {"qp": peer_qp, "pid": peer_pid, "host": found[peer_pid]["host"]}


def test_all_fabrics_are_shown_unless_one_is_named(anyverbs, stage, hosts):
    private = hosts[0].as_administrator  # No other test's processes show there.
    [(red, _)] = stage("Failed", options=["--fabric", "red"], within=private)
    [(blue, _)] = stage("Failed", options=["--fabric", "blue"], within=private)
    assert snapshot(anyverbs, "--fabric", "red") == {}

    def fabrics(*options, variable=""):
        command = [*private, anyverbs.path, "top", "--json", *options]
        output = subprocess.check_output(command, env={"ANYVERBS_FABRIC": variable}, timeout=PATIENCE_S)
        return {process["fabric"]: process["pid"] for process in json.loads(output)["processes"]}

    assert fabrics() == {"red": red, "blue": blue}
    assert fabrics(variable="red") == {"red": red}
    assert fabrics("--fabric", "blue", variable="red") == {"blue": blue}


def test_stopped_process_is_shown_and_hangs_nobody(anyverbs, stage):
    (stopped, _), (other, _) = stage("Still", 2)
    os.kill(stopped, signal.SIGSTOP)
    try:
        wait_for(lambda: is_stopped(stopped))
        found = answering(anyverbs, 1)
    finally:
        os.kill(stopped, signal.SIGCONT)
    assert (found[stopped]["status"], found[stopped]["program"]) == ("stopped", "show-scenes")
    assert found[other]["queue_pairs"][0]["peer"]["pid"] == stopped
    assert len(answering(anyverbs, 2)) == 2


def test_watchers_that_never_read_cost_the_process_nothing(anyverbs, stage):
    [(pid, qp)] = stage("Crowd")
    descriptors = len(os.listdir(f"/proc/{pid}/fd"))
    with contextlib.ExitStack() as sockets:
        for stays in [True, False] * 5:
            watcher = sockets.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            watcher.connect(socket_name(anyverbs, qp >> 8 & 1023))
            if not stays:
                watcher.close()
        assert len(answering(anyverbs, 1)[pid]["queue_pairs"]) == 3002
        wait_for(lambda: len(os.listdir(f"/proc/{pid}/fd")) <= descriptors + 2)  # It also connects to itself.


def test_process_without_a_free_descriptor_answers_later(anyverbs, stage):
    [(pid, _)] = stage("Failed")
    usual = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, usual[1]))
    status = snapshot(anyverbs)[pid]["status"]
    resource.prlimit(pid, resource.RLIMIT_NOFILE, usual)
    assert status == "no answer"
    assert list(answering(anyverbs, 1)) == [pid]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_gets_no_answer(anyverbs, stage):
    [(_, qp)] = stage("Failed")
    name = socket_name(anyverbs, qp >> 8 & 1023)
    ask = f"import socket; s = socket.socket(1, socket.SOCK_SEQPACKET); s.connect({name!r}); print(len(s.recv(99)))"
    for user, length in [(0, 8), (65534, 0)]:
        answer = subprocess.check_output(["/usr/bin/python3", "-c", ask], user=user, cwd="/", timeout=PATIENCE_S)
        assert int(answer) == length


@pytest.mark.parametrize(("version", "length"), [(1, 128), (2, 0), (2, 1113), (2, 1112 + (160 << 30)), (2, None)])
def test_answer_that_is_not_understood_is_reported(anyverbs, version, length):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, ThreadPoolExecutor(1) as pool:
        listener.bind(socket_name(anyverbs, 5))
        listener.listen()
        found = pool.submit(snapshot, anyverbs)
        while not found.done():
            if select.select([listener], [], [], 0.01)[0]:
                with listener.accept()[0] as watcher, open(os.memfd_create("status"), "wb") as file:
                    file.truncate(length or 0)
                    socket.send_fds(watcher, [struct.pack("Q", version)], [] if length is None else [file.fileno()])
    assert found.result()[os.getpid()]["status"] == "other version"


def plain_output(anyverbs, until):
    """What it has printed by the time that a pattern matches."""
    with subprocess.Popen([anyverbs.path, "top"], env=anyverbs.environment, stdout=subprocess.PIPE) as top:
        text, deadline = b"", time.monotonic() + PATIENCE_S
        while not re.search(until, text) and time.monotonic() < deadline and top.poll() is None:
            text += top.stdout.readline()
        top.terminate()
    assert re.search(until, text), text
    return text


def test_pipe_gets_plain_tables_again_and_again(anyverbs, stage):
    [(pid, qp)] = stage("Failed")
    text = plain_output(anyverbs, rb"(?s)(1 process and 2 queue pairs on fabric .* RTS .*){2}").decode()
    assert re.search(rf"(?m)^ *{pid} {qp:#x} +any_0 +RC +ERR +0x\w+@{pid} .* 2 +1$", text)
    assert "\x1b" not in text


def test_name_of_a_program_is_escaped(anyverbs, stage, scenes, tmp_path):
    name = b'a\x1b[2J"\\\n\x7f\xc2\x9b\xff) S \xf0\x9f\x90\x9b\xed\xa0'
    link = tmp_path / os.fsdecode(name)
    link.symlink_to(scenes)
    [(pid, _)] = stage("Failed", program=link)
    assert answering(anyverbs, 1)[pid]["program"] == name.decode(errors="replace")
    assert re.fullmatch(r"[ -~\n]*", anyverbs.output("top", "--json"))
    text = plain_output(anyverbs, rb" RTS ")
    assert re.fullmatch(rb"[ -~\n]*", text)
    assert rb'a\x1b[2J"\x5c\x0a\x7f\xc2\x9b\xff) S ' in text


class Screen(contextlib.ExitStack):
    """`top` in a terminal of its own."""

    def __init__(self, anyverbs):
        super().__init__()
        self.keyboard, self.device = os.openpty()
        for descriptor in (self.keyboard, self.device):
            self.callback(os.close, descriptor)
        self.usual_mode = termios.tcgetattr(self.device)
        self.resize(24, 80)
        self.unread = b""
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], self.device)
        command = ["setsid", "--ctty", anyverbs.path, "top"]
        self.top = self.enter_context(
            subprocess.Popen(command, env=anyverbs.environment | {"TERM": "xterm"}, **streams)
        )
        self.callback(self.top.kill)
        self.read_past(ENTER)

    def resize(self, rows, columns):
        fcntl.ioctl(self.keyboard, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def read_past(self, mark):
        while mark not in self.unread:
            assert select.select([self.keyboard], [], [], PATIENCE_S)[0]
            self.unread += os.read(self.keyboard, 65536)
        text, _, self.unread = self.unread.partition(mark)
        return text

    def lines(self):
        return re.sub(r"\x1b\[[KJ]|\r", "", self.read_past(HOME).decode()).split("\n")


def test_terminal_shows_the_busiest_and_fits_its_window(anyverbs, stage):
    [(_, qp)] = stage("Crowd")
    with Screen(anyverbs) as screen:
        for rows, columns in [(24, 80), (40, 150), (9, 30)]:
            screen.resize(rows, columns)
            lines = wait_for(lambda rows=rows: len(lines := screen.lines()) == rows and lines)
            assert max(map(len, lines)) <= columns
            assert f" {qp:#x} " in lines[6]
            assert ("RECV-CQ" in lines[5], "ERR" in lines[5]) == (columns == 150, columns >= 80)
            assert lines[-1].startswith(f"and {3002 - (rows - 7)} more")


@pytest.mark.parametrize(("key", "status"), [(b"q", 0), (b"\x03", 0), (None, -signal.SIGTERM)])
def test_terminal_is_restored(anyverbs, key, status):
    with Screen(anyverbs) as screen:
        assert termios.tcgetattr(screen.device) != screen.usual_mode
        for _ in range(2):  # Under ThreadSanitizer, a signal that comes before the first wait is sometimes lost.
            screen.lines()
        if key:
            os.write(screen.keyboard, key)
        else:
            screen.top.terminate()
        assert screen.read_past(LEAVE).endswith(b"\x1b[?25h")
        assert screen.top.wait(PATIENCE_S) == status
        assert termios.tcgetattr(screen.device) == screen.usual_mode
