"""`anyverbs run --hosts`, `--host`, `ssh` and `fault`."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

STATE = "cat /sys/class/infiniband/{}/ports/1/state"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.fixture
def start(anyverbs):
    """Starts a run, and gives it once its programs have printed so many lines."""
    started = []

    def start_run(*words, lines=1):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen([anyverbs.path, "run", *words], env=anyverbs.environment, text=True, **pipes))
        return started[-1], [started[-1].stdout.readline().strip() for _ in range(lines)]

    yield start_run
    for run in started:
        run.terminate()
        run.communicate(timeout=60)


def test_each_host_runs_the_command_and_is_named_in_its_output(anyverbs):
    script = 'echo "$ANYVERBS_HOST of $ANYVERBS_HOSTS on $(uname -n) reads $(cat)"; printf "no newline" >&2'
    result = anyverbs("run", "--hosts", "3", "--", "sh", "-c", script, input="this")
    assert sorted(result.stdout.splitlines()) == [
        "host0: 0 of 3 on host0 reads this",
        "host1: 1 of 3 on host1 reads ",
        "host2: 2 of 3 on host2 reads ",
    ]
    assert sorted(result.stderr.splitlines()) == [f"host{host}: no newline" for host in range(3)]
    assert result.returncode == 0


def test_long_output_stays_in_whole_lines(anyverbs):
    lines = anyverbs.output("run", "--hosts=4", "seq", "20000").splitlines()
    for host in range(4):
        assert [line for line in lines if line.startswith(f"host{host}:")] == [
            f"host{host}: {number}" for number in range(1, 20001)
        ]


@pytest.mark.parametrize(("ending", "status"), [("exit 7", 7), ("kill -USR1 $$", -signal.SIGUSR1)])
def test_a_failure_ends_the_others_and_all_that_they_have_started(start, ending, status):
    stubborn = "trap '' TERM; setsid sleep 600 & echo $!; wait"
    script = f'if [ "$ANYVERBS_HOST" = 0 ]; then read -r go; {ending}; else {stubborn}; fi'
    run, lines = start("--hosts", "3", "sh", "-c", script, lines=2)
    errors = run.communicate("go\n", timeout=60)[1]
    assert run.returncode == status
    assert "the program on host0 has" in errors
    assert not any(is_alive(line.split()[1]) for line in lines)


@pytest.mark.parametrize("options", ["--hosts 2", "--check"])
@pytest.mark.parametrize("then", ["wait", "exit"], ids=["child", "daemon"])
def test_what_the_shell_had_started_is_left_alone(anyverbs, options, then, tmp_path):
    line = f"""
        (until [ -e go ]; do sleep 0.01; done; sleep 600 & echo $! >server; {then}) >/dev/null 2>&1 &
        exec '{anyverbs.path}' run {options} sh -c 'touch go; until [ -s server ]; do sleep 0.01; done; exit 3'
    """
    result = subprocess.run(
        ["sh", "-c", line], env=anyverbs.environment, cwd=tmp_path, capture_output=True, check=False
    )
    server = int((tmp_path / "server").read_text())
    assert is_alive(server)
    os.kill(server, signal.SIGKILL)
    assert result.returncode == 3
    assert b"left processes" not in result.stderr


def test_late_output_is_either_shown_or_missed_aloud(anyverbs):
    result = anyverbs("run", "--hosts", "1", "sh", "-c", "(sleep 0.1; echo late) &")
    assert "late" in result.stdout or "is lost" in result.stderr


@pytest.mark.parametrize("closing", ["<&-", ">&-", "<&- >&- 2>&-"])
@pytest.mark.parametrize("where", ["--host 1", "--hosts 2"])
def test_a_standard_stream_may_be_closed(anyverbs, where, closing):
    line = f"exec '{anyverbs.path}' run {where} sleep 0.1 {closing}"
    subprocess.run(["sh", "-c", line], env=anyverbs.environment, timeout=30, check=True)


def test_a_reader_that_does_not_read_cannot_keep_a_run_alive(anyverbs, start):
    run, _ = start("--hosts", "2", "yes")
    anyverbs.output("fault", "set", "host-down host=1")
    run.terminate()
    assert run.wait(60) == -signal.SIGTERM


def test_output_that_is_lost_is_not_lost_in_silence(anyverbs):
    line = f"exec '{anyverbs.path}' run --hosts 2 echo text >/dev/full"
    result = subprocess.run(["sh", "-c", line], env=anyverbs.environment, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (1, "anyverbs: cannot write the output: No space left on device\n")
    left = anyverbs("run", "--hosts", "1", "sh", "-c", "sleep 600 & echo $!")
    os.kill(int(left.stdout.split()[1]), signal.SIGKILL)
    assert "has left processes running" in left.stderr


def test_a_signal_reaches_every_host(start):
    run, _ = start("--hosts", "2", "sh", "-c", "trap 'echo bye; kill $!; exit 0' HUP; sleep 600 & echo; wait", lines=2)
    run.send_signal(signal.SIGHUP)
    assert sorted(run.communicate(timeout=60)[0].splitlines()) == ["host0: bye", "host1: bye"]
    assert run.returncode == 0


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("run --hosts 0 true", "--hosts cannot be '0': use a number of hosts from 1 to 254"),
        ("run --hosts 255 true", "from 1 to 254"),
        ("run --hosts two true", "--hosts cannot be 'two'"),
        ("run --host 254 true", "from 0 to 253"),
        ("run --hosts 2 --host 1 true", "not both"),
        ("run --host 1 --net lo true", "cannot be on a real network"),
        ("run --fault partition,host=1 true", "needs simulated hosts"),
        ("run --hosts 2 --fault partition true", "say which hosts"),
        ("run --hosts 2 --fault latency=1ms,nth=2 true", "for all packets"),
        ("run --hosts 2 --fault drop,host=0,1 true", "join hosts with '|'"),
        ("run --hosts 2 --fault drop,host=2 true", "names host2"),
        ("ssh example.org true", "the host cannot be 'example.org'"),
        ("ssh", "name a host"),
        ("fault sett drop", "Did you mean 'set'?"),
    ],
)
def test_mistakes(anyverbs, words, said):
    result = anyverbs(*words.split())
    assert (result.returncode, said in result.stderr) == (2, True), result.stderr


def test_ssh_takes_what_launchers_give_it(anyverbs, build):
    words = ["-x", "-o", "BatchMode=yes", "-p22", "user@HOST2", "-n", "uname", "-n;", "exit", "3"]
    for command in ([anyverbs.path, "ssh"], [build / "bin/anyverbs-ssh"]):
        result = subprocess.run([*command, *words], env=anyverbs.environment, capture_output=True, check=False)
        assert (result.returncode, result.stdout, result.stderr) == (3, b"host2\n", b"")
    assert anyverbs("ssh", "-n", "127.100.1.3", "cat; uname -n", input="unread").stdout == "host2\n"
    assert anyverbs.output("run", "--host", "3", anyverbs.path, "ssh", "localhost", "uname -n") == "host3\n"


def test_a_host_outlasts_a_copy_of_the_launchers_environment(anyverbs):
    rank = "env ANYVERBS_HOST=0 sh -c 'echo $ANYVERBS_HOST; uname -n'"
    assert anyverbs.output("run", "--host", "0", anyverbs.path, "ssh", "host3", rank) == "3\nhost3\n"
    assert anyverbs.output("run", "--host", "0", anyverbs.path, "ssh", "3", anyverbs.path, "run --host 0 uname -n") == (
        "host0\n"
    )


def test_a_host_keeps_its_devices_and_its_rules_for_a_later_command(anyverbs, start):
    start("--hosts", "2", "--nic", "mlx5,mlx5", "sh", "-c", "echo; exec sleep 600", lines=2)

    def states(host):
        return anyverbs.output("run", "--host", host, "sh", "-c", STATE.format("mlx5_*")).splitlines()

    assert "mlx5_1" in anyverbs.output("devices", "--host", "1")
    assert "it has --nic mlx5,mlx5 for as long as" in anyverbs("run", "--host", "1", "--nic", "efa", "true").stderr
    anyverbs.output("run", "--hosts", "2", "true")
    number = anyverbs.output("fault", "set", "port-down", "host=1", "device=mlx5_1").strip()
    assert (states("0"), states("1")) == (["4: ACTIVE"] * 2, ["4: ACTIVE", "1: DOWN"])
    assert json.loads(anyverbs.output("fault", "list", "--json"))["rules"] == [
        {"id": int(number), "fired": 1, "rule": "port-down host=1 device=mlx5_1"}
    ]
    anyverbs.output("fault", "set", "port-up")
    assert states("1") == ["4: ACTIVE"] * 2
    anyverbs.output("fault", "lift", "all")
    assert anyverbs.output("fault", "list") == "ID  FIRED  RULE\n"
    for words, said in [
        ("set drop host=5", "names host5"),
        ("set drop device=efa_0", "there is only mlx5_0 mlx5_1"),
        (f"lift {number}", f"has no rule '{number}'"),
    ]:
        result = anyverbs("fault", *words.split())
        assert (result.returncode, said in result.stderr) == (2, True), result.stderr


def test_fault_needs_a_job(anyverbs):
    for words in ("list", "set drop", "lift all"):
        result = anyverbs("fault", *words.split())
        assert (result.returncode, "nothing runs on fabric" in result.stderr) == (1, True)


def test_fault_reaches_a_running_job_that_has_no_hosts(anyverbs, start):
    server, _ = start("--", "sh", "-c", "echo; exec ib_send_bw -R")
    wait_until(lambda: json.loads(anyverbs.output("top", "--json"))["processes"])
    anyverbs.output("fault", "set", "port-down")
    assert anyverbs.output("run", "sh", "-c", STATE.format("any_0")) == "1: DOWN\n"
    anyverbs.output("fault", "lift", "all")
    anyverbs.output("fault", "set", "status=REM_OP_ERR op=recv nth=3")
    anyverbs("run", "ib_send_bw", "-R", "127.0.0.1")
    assert "'status=REM_OP_ERR op=recv nth=3' fails this receive" in server.communicate(timeout=60)[1]


def test_the_death_of_a_host_kills_its_processes_and_no_others(anyverbs, start):
    daemon = "(env -i setsid sh -c 'echo $$; exec sleep 600' &)"
    script = f'{daemon}; if [ "$ANYVERBS_HOST" = 0 ]; then read -r go; else sleep 600; fi'
    run, lines = start("--hosts", "2", "sh", "-c", script, lines=2)
    pids = dict(line.split() for line in lines)
    anyverbs.output("fault", "set", "host-down host=1")
    wait_until(lambda: not is_alive(pids["host1:"]))
    assert is_alive(pids["host0:"])
    refused = anyverbs("ssh", "host1", "echo started")
    assert (refused.returncode, refused.stdout, "'host-down host=1' is lifted" in refused.stderr) == (255, "", True)
    os.kill(int(pids["host0:"]), signal.SIGKILL)
    assert "host1 has died" in run.communicate("go\n", timeout=60)[1]
    assert run.returncode == 0


def test_a_rule_of_a_run_ends_with_it(anyverbs, start):
    start("--host", "0", "sh", "-c", "echo; exec sleep 600")
    result = anyverbs("run", "--host", "1", "--fault", "port-down;latency=1ms", "sh", "-c", STATE.format("any_0"))
    assert (result.stdout, result.stderr) == ("1: DOWN\n", "anyverbs: the fault rule 'latency=1ms' never fired.\n")
    assert anyverbs.output("fault", "list") == "ID  FIRED  RULE\n"
    killed, _ = start("--host", "1", "--fault", "partition host=1", "sh", "-c", "echo; exec sleep 600")
    assert "partition" in anyverbs.output("fault", "list")
    killed.kill()
    killed.wait()
    wait_until(lambda: "partition" not in anyverbs.output("fault", "list"))


def test_hosts_need_no_namespace(anyverbs, build):
    confined = build / "tests/hosts/confined"
    assert subprocess.run([confined, "unshare", "--user", "true"], capture_output=True, check=False).returncode != 0
    client = "until ib_write_bw -R -n 100 host0; do sleep 0.1; done"
    script = f'if [ "$ANYVERBS_HOST" = 0 ]; then ib_write_bw -R -n 100; else {client}; fi'
    words = [confined, anyverbs.path, "run", "--hosts", "2", "--require-traffic=6M", "sh", "-c", script]
    result = subprocess.run(words, env=anyverbs.environment, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 0, result.stderr
