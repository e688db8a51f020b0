"""--counters and --require-traffic, with their collector."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

TOO_LITTLE = 67
PR_SET_CHILD_SUBREAPER = 36
KEYS = ("requests", "request_bytes", "receives", "receive_bytes", "served", "served_bytes")
# What the scenes Mix and MixWithoutAnEnd do.
ONE_SIDED, ONE_SIDED_BYTES = 10 * (2 * 34 + 1), 10 * (2 * (8 + 5000 + 3_000_000 + 31 * 100) + 8)
RECEIVED_BYTES = 2_000_300
MOVED = ONE_SIDED_BYTES + RECEIVED_BYTES
REQUESTER = [ONE_SIDED + 2, MOVED, 0, 0, 0, 0]
TARGET = [0, 0, 2, RECEIVED_BYTES, ONE_SIDED, ONE_SIDED_BYTES]
BOTH = [one + other for one, other in zip(REQUESTER, TARGET, strict=True)]

starts_system_programs = pytest.mark.skipif(
    os.environ.get("ANYVERBS_BUILD", "").endswith("san"), reason="a sanitized library needs a sanitized program"
)


@pytest.fixture
def counters(tmp_path):
    return tmp_path / "counters"


def wait_for(condition):
    while not (result := condition()):
        time.sleep(0.01)
    return result


def numbers(counted):
    return [counted[key] for key in KEYS]


def lines_of(path, count):
    """Waits for so many lines, and checks that the total in each is the sum so far."""
    wait_for(lambda: path.read_text().count("\n") >= count)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert len(lines) == count
    for last, line in enumerate(lines, 1):
        assert numbers(line["total"]) == [sum(each[key] for each in lines[:last]) for key in KEYS]
        assert line["total"]["processes"] == last
    return lines


def collector_in(variable):
    """The pid of the run's collector, or None if it has ended."""
    name = f"/collector/{variable.split('.')[0]}"
    rows = [row.split() for row in Path("/proc/net/unix").read_text().splitlines() if row.endswith(name)]
    sockets = {f"socket:[{row[6]}]" for row in rows}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "comm").read_text() == "anyverbs-count\n" and sockets & {
                os.readlink(file) for file in (process / "fd").iterdir()
            }:
                return int(process.name)
    return None


@contextlib.contextmanager
def waiting_shell(anyverbs, options, script, *arguments):
    """A run whose script goes on when its input ends. Gives the run and its ANYVERBS_COLLECTORS."""
    command = [anyverbs.path, "run", *options, "sh", "-c", f"echo $ANYVERBS_COLLECTORS; {script}", "sh", *arguments]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=anyverbs.environment, text=True, **pipes) as run:
        yield run, run.stdout.readline()


@pytest.mark.parametrize(
    ("scene", "options"),
    [
        ("", []),
        ("shareable", []),
        ("", ["--direct-copy", "off"]),
        ("", ["--check"]),
        ("", ["--nic", "mlx5"]),
        ("stopped", ["--direct-copy", "on"]),
        ("stopped shareable", ["--direct-copy", "on"]),
    ],
    ids=str,
)
def test_both_sides_count_on_every_route(anyverbs, program, counters, scene, options):
    if "stopped" in scene:
        checks = json.loads(anyverbs.output("doctor", "--json", *options))["checks"]
        if not all(check["works"] for check in checks):
            pytest.skip("this system allows no direct copy, which a stopped target needs")
    result = anyverbs("run", "--counters", counters, *options, *program("Mix"), env={"TEST_SCENE": scene})
    assert result.returncode == 0, result.stdout + result.stderr
    assert sorted(map(numbers, lines_of(counters, 2))) == [TARGET, REQUESTER]


def test_write_that_chaos_tears_keeps_its_bytes(anyverbs, program, counters):
    assert anyverbs("run", "--counters", counters, "--chaos", *program("Mix")).returncode == 0
    total = lines_of(counters, 2)[-1]["total"]
    assert (total["request_bytes"], total["receive_bytes"] + total["served_bytes"]) == (MOVED, MOVED)


@pytest.mark.parametrize(
    ("end", "status"),
    [("kill", -9), ("group", -9), ("_exit", 0), pytest.param("exec", 0, marks=starts_system_programs)],
)
def test_counts_survive_any_end(anyverbs, program, counters, end, status):
    command = [anyverbs.path, "run", "--counters", counters, *program("MixWithoutAnEnd")]
    run = subprocess.Popen(command, env=anyverbs.environment | {"TEST_SCENE": end}, start_new_session=True)
    assert run.wait() == status
    [line] = lines_of(counters, 1)
    assert (line["pid"], line["program"], numbers(line)) == (run.pid, "show-scenes", BOTH)
    assert sum(line["routes"].values()) >= MOVED
    assert "host" not in line


def test_forked_child_starts_from_nothing(anyverbs, program, counters):
    anyverbs("run", "--counters", counters, *program("MixWithoutAnEnd"), env={"TEST_SCENE": "fork"})
    assert list(map(numbers, lines_of(counters, 2))) == [[0] * len(KEYS), BOTH]


@starts_system_programs
def test_nested_runs_share_a_total_and_name_their_hosts(anyverbs, program, counters):
    script = '"$0" run --host 1 "$@" && "$0" run --host 2 --require-traffic "$@"'
    anyverbs.output("run", "--quiet", "--counters", counters, "sh", "-c", script, anyverbs.path, *program("Mix"))
    assert [line["host"] for line in lines_of(counters, 4)] == ["host1", "host1", "host2", "host2"]


def test_run_on_several_hosts_has_one_total_and_one_demand(anyverbs, program, counters):
    options = ["--hosts", "2", "--counters", counters, f"--require-traffic={2 * MOVED}"]
    assert anyverbs("run", *options, *program("Mix")).returncode == 0
    assert sorted(line["host"] for line in lines_of(counters, 4)) == ["host0", "host0", "host1", "host1"]


def test_target_on_another_simulated_host_counts(anyverbs, program, counters):
    result = anyverbs("run", "--host", "0", "--counters", counters, *program("Mix"), env={"TEST_SCENE": "apart"})
    assert result.returncode == 0, result.stdout + result.stderr
    found = {line["host"]: line for line in lines_of(counters, 2)}
    assert numbers(found["host0"]) == REQUESTER
    target = found["host1"]
    assert (target["receives"], target["receive_bytes"], target["served_bytes"]) == (2, RECEIVED_BYTES, ONE_SIDED_BYTES)
    assert target["served"] >= ONE_SIDED  # The link asks for a long read in parts.


def test_nested_run_has_its_own_file_and_counts_in_the_outer_one(anyverbs, program, counters):
    inner = [anyverbs.path, "run", "--counters", counters, *program("Mix")]
    anyverbs.output("run", "--quiet", f"--require-traffic={MOVED}", *inner)
    assert numbers(lines_of(counters, 2)[-1]["total"]) == BOTH


@starts_system_programs
def test_processes_write_their_own_lines_if_the_collector_is_killed(anyverbs, program, counters):
    with waiting_shell(anyverbs, ["--counters", counters], 'read line; "$@"', *program("Mix")) as (run, variable):
        os.kill(collector_in(variable), signal.SIGKILL)
        wait_for(lambda: not collector_in(variable))
        run.communicate()
    assert run.returncode == 0
    assert sorted(numbers(json.loads(line)) for line in counters.read_text().splitlines()) == [TARGET, REQUESTER]


@starts_system_programs
def test_collector_holds_no_stream_and_ends_with_the_run(anyverbs, counters):
    with waiting_shell(anyverbs, ["--counters", counters], "exec >&-; read line") as (run, variable):
        assert run.stdout.read() == ""
        collector = collector_in(variable)
        held = {file.stat().st_ino for file in Path(f"/proc/{collector}/fd").iterdir()}
        assert os.fstat(run.stdin.fileno()).st_ino not in held
        assert os.getsid(collector) == collector
        assert b"read line" not in Path(f"/proc/{collector}/cmdline").read_bytes()
    wait_for(lambda: not collector_in(variable))


@pytest.mark.parametrize("is_subreaper", [0, 1])
@starts_system_programs
def test_program_has_no_child_to_wait_for(anyverbs, counters, is_subreaper):
    script = "import os\ntry: os.waitpid(-1, os.WNOHANG)\nexcept ChildProcessError: print('none')"
    output = anyverbs.output(
        *("run", "--counters", counters, sys.executable, "-c", script),
        preexec_fn=lambda: ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, is_subreaper, 0, 0, 0),
    )
    assert output == "none\n"


@starts_system_programs
def test_run_that_moves_nothing_fails_and_names_the_usual_causes(anyverbs):
    result = anyverbs("run", "--require-traffic", "true", env={"MC_FORCE_TCP": "1\x1b[2J", "NCCL_IB_DISABLE": "1"})
    assert result.returncode == TOO_LITTLE
    assert "moved 0 bytes" in result.stderr
    places = [result.stderr.index(text) for text in ("NCCL_IB_DISABLE=1", r"MC_FORCE_TCP=1\x1b[2J", "I_MPI_FABRICS")]
    assert places == sorted(places)
    assert "--hosts" in result.stderr


@pytest.mark.parametrize(("size", "status"), [(MOVED, 0), (MOVED + 1, TOO_LITTLE), ("1.5 MiB", 0), ("1g", TOO_LITTLE)])
def test_a_byte_counts_once(anyverbs, program, size, status):
    result = anyverbs("run", f"--require-traffic={size}", *program("Mix"))
    assert (result.returncode, f"moved {MOVED} bytes" in result.stderr) == (status, status != 0)


@starts_system_programs
def test_killed_process_counts_towards_the_demand(anyverbs, program):
    command = ["sh", "-c", '"$@"; true', "sh", *program("MixWithoutAnEnd")]
    assert anyverbs("run", f"--require-traffic={MOVED}", *command).returncode == 0


@starts_system_programs
def test_failure_of_the_program_comes_first(anyverbs):
    result = anyverbs("run", "--require-traffic", "sh", "-c", "exit 3")
    assert (result.returncode, "--require-traffic" in result.stderr) == (3, False)


@starts_system_programs
def test_nested_run_does_not_demand_it_again(anyverbs, program):
    script = '"$0" run true && "$0" run "$@"'
    anyverbs.output("run", "--quiet", "--require-traffic", "sh", "-c", script, anyverbs.path, *program("Mix"))


@starts_system_programs
def test_demand_can_come_from_the_environment_and_be_lifted(anyverbs):
    demand = {"ANYVERBS_REQUIRE_TRAFFIC": "1"}
    assert anyverbs("run", "true", env=demand).returncode == TOO_LITTLE
    assert anyverbs("run", "--require-traffic=off", "true", env=demand).returncode == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--require-traffic=lots"], "cannot be 'lots'"), (["--require-traffic", "1M"], "write --require-traffic=1M")],
)
def test_bad_size_is_refused(anyverbs, words, message):
    result = anyverbs("run", *words, "true")
    assert (result.returncode, message in result.stderr) == (2, True)
