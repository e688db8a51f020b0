"""What `anyverbs run` adds around a program under --check, --chaos and --fault."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys

import pytest

OPEN = """
import ctypes, sys
verbs = ctypes.CDLL(None)
for name in ("ibv_get_device_list", "ibv_open_device", "ibv_alloc_pd"):
    getattr(verbs, name).restype = ctypes.c_void_p
context = ctypes.c_void_p(verbs.ibv_open_device(ctypes.c_void_p.from_address(verbs.ibv_get_device_list(None))))
domain = ctypes.c_void_p(verbs.ibv_alloc_pd(context))
"""
CLEAN = OPEN + "verbs.ibv_dealloc_pd(domain); verbs.ibv_close_device(context)"
FREES_TWICE = OPEN + "verbs.ibv_dealloc_pd(domain); verbs.ibv_dealloc_pd(domain); verbs.ibv_close_device(context)"

pytestmark = pytest.mark.skipif("san" in os.environ.get("ANYVERBS_BUILD", "")[-4:], reason="Python is not sanitized")


def python(script):
    return ["--", sys.executable, "-c", script]


def test_error_in_any_process_fails_the_run(anyverbs):
    # The parent succeeds, and its child inherits no descriptor.
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {FREES_TWICE!r}])"
    result = anyverbs("run", "--check", *python(parent))
    assert result.returncode == 66
    assert "--check found 1 error, and gave 0 pieces of advice" in result.stderr


def test_advice_does_not_fail_the_run_and_the_programs_own_status_wins(anyverbs):
    leaks = anyverbs("run", "--check", *python(OPEN))
    assert (leaks.returncode, leaks.stderr.count("advice [leak]")) == (0, 2)
    assert anyverbs("run", "--check", *python(FREES_TWICE + "; sys.exit(3)")).returncode == 3
    assert anyverbs.output("run", "--check", *python(CLEAN)) == ""


def test_leaks_of_a_failing_process_take_one_line(anyverbs, tmp_path):
    result = anyverbs("run", "--report", tmp_path / "report", *python(OPEN + "sys.exit(3)"))
    listed, _verdict = result.stderr.splitlines()
    assert re.search(r"advice \[leak\]: .* 1 context from .*, 1 protection domain from ", listed)
    assert (result.returncode, (tmp_path / "report").read_text().count('"role":"created"')) == (3, 2)


def test_report_holds_the_findings_of_this_run_alone(anyverbs, tmp_path):
    report = tmp_path / "findings.jsonl"
    for _ in range(2):
        anyverbs("run", "--report", report.name, *python("import os; os.chdir('/')" + FREES_TWICE), cwd=tmp_path)
    (finding,) = map(json.loads, report.read_text().splitlines())
    assert (finding["severity"], finding["kind"]) == ("error", "bad-handle")
    assert [stack["role"] for stack in finding["stacks"]] == ["used", "destroyed", "created"]


def test_report_escapes_a_hostile_name(anyverbs, tmp_path):
    name = b'a"\\\x1b[2J\xff'
    rename = f"import os, sys; os.execv(sys.executable, [{name!r}, '-c', {FREES_TWICE!r}])"
    anyverbs("run", "--report", tmp_path / "report", *python(rename), env={"PYTHONHOME": sys.base_prefix})
    assert json.loads((tmp_path / "report").read_text())["program"] == name.decode("latin-1")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_signal_reaches_the_program_and_ends_the_run_alike(anyverbs, number):
    command = [anyverbs.path, "run", "--check", "sh", "-c", "echo started; exec sleep 60"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, env=anyverbs.environment, stdout=subprocess.PIPE, preexec_fn=restore) as run:
        assert run.stdout.readline() == b"started\n"
        run.send_signal(number)
        assert run.communicate(timeout=30)[0] == b""  # The pipe ends only when the program has.
        assert run.returncode == -number


def test_nested_run_counts_in_the_outer_one(anyverbs):
    inner = shlex.join([str(anyverbs.path), "run", *python(FREES_TWICE)])
    result = anyverbs("run", "--check", "--fault", "fail=EIO call=ibv_close_device", "sh", "-c", f"{inner}; true")
    assert result.returncode == 66
    assert "never fired" not in result.stderr


def test_processes_that_outlive_the_program_are_mentioned(anyverbs):
    waits_for_supervisor = "(while kill -0 $PPID; do sleep 0.05; done) >&- 2>&- & printf $!"
    result = anyverbs("run", "--check", "sh", "-c", waits_for_supervisor)
    assert f"left processes running: sh (pid {result.stdout})." in result.stderr


def test_a_helper_that_ends_with_the_program_is_not_mentioned(anyverbs):
    script = "from multiprocessing import resource_tracker; resource_tracker.ensure_running()"
    assert "left processes" not in anyverbs("run", "--check", *python(script)).stderr


def test_hangup_of_the_terminal_reaches_the_program(anyverbs):
    pid, terminal = pty.fork()
    if pid == 0:
        os.execve(
            anyverbs.path, ["anyverbs", "run", "--check", "sh", "-c", "echo; exec sleep 30"], anyverbs.environment
        )
    os.read(terminal, 1)
    os.close(terminal)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGHUP


def test_run_stops_and_goes_on_with_the_program(anyverbs):
    command = [anyverbs.path, "run", "--check", "env", "--default-signal=TSTP", "sh", "-c", "kill -TSTP $$; exit 5"]
    with subprocess.Popen(command, env=anyverbs.environment, process_group=0) as run:
        assert os.WIFSTOPPED(os.waitpid(run.pid, os.WUNTRACED)[1])
        run.send_signal(signal.SIGCONT)
        assert run.wait(timeout=30) == 5


def test_rule_that_fires_in_no_process_is_reported(anyverbs):
    both = f"import subprocess, sys; [subprocess.run([sys.executable, '-c', s]) for s in ({CLEAN!r}, {OPEN!r})]"
    result = anyverbs("run", "--fault", "fail=EIO call=ibv_close_device", "--fault", "drop nth=5", *python(both))
    assert re.findall("'(.*)' never fired", result.stderr) == ["drop nth=5"]
    assert "ibv_close_device refused (EIO): the fault rule" in result.stderr


def test_rule_in_a_variable_is_reported_by_the_process(anyverbs):
    result = anyverbs("run", "env", "ANYVERBS_FAULT=duplicate", sys.executable, "-c", CLEAN)
    assert "'duplicate' never fired. Only UD" in result.stderr


def test_first_call_of_all_can_fail(anyverbs):
    script = "import ctypes; print(ctypes.CDLL(None).ibv_get_device_list(None))"
    assert anyverbs("run", "--fault", "fail=EPERM call=ibv_get_device_list", *python(script)).stdout == "0\n"


@pytest.mark.parametrize("option", ["--chaos", "--fault=fail=EIO call=ibv_alloc_pd share=99.999%"])
def test_seed_is_passed_on_and_printed_if_the_run_fails(anyverbs, option):
    script = OPEN + "import os; print(os.environ['ANYVERBS_SEED'], end=''); sys.exit(int(sys.argv[1]))"
    result = anyverbs("run", option, *python(script), "1")
    assert re.findall(r"--seed (\d+)", result.stderr) == [result.stdout]
    assert "--seed 16" in anyverbs("run", option, "--seed", "0x10", *python(script), "1").stderr
    assert "seed" not in anyverbs("run", option, *python(script), "0").stderr


def test_failing_run_names_the_liberties_that_were_taken(anyverbs, build):
    result = anyverbs("run", "--chaos=write-order", "--seed", "5", build / "examples/bugs/polling_last_byte")
    assert "failed after taking these liberties: --chaos=write-order --seed 5." in result.stderr
    assert "had taken no liberty" in anyverbs("run", "--chaos", "false").stderr


def test_probe_is_explained_when_the_program_then_fails(anyverbs):
    probe = OPEN + "verbs.efadv_query_device(context, None, 0); "
    assert anyverbs.output("run", *python(probe)) == ""
    for end in ("sys.exit(1)", "verbs.abort()", "ctypes.string_at(0)"):
        for options in ([], ["--check"]):
            said = anyverbs("run", *options, *python(probe + end)).stderr
            assert len(re.findall(r"possibly unrelated.* efadv_query_device refused \(EOPNOTSUPP\)", said)) == 1, said


def test_asking_for_dma_bufs_is_a_probe(anyverbs):
    probe = OPEN + "verbs.ibv_reg_dmabuf_mr(domain, 0, 0, 0, -1, 0); "
    assert anyverbs.output("run", *python(probe)) == ""
    assert "the descriptor is -1" in anyverbs("run", *python(probe + "sys.exit(1)")).stderr


def test_supervisor_explains_the_probe_of_a_process_that_cannot(anyverbs):
    probe = OPEN + "verbs.efadv_query_device(context, None, 0); import os; "
    assert anyverbs.output("run", "--check", *python(probe + "os._exit(0)")) == ""
    for end in ("os._exit(1)", "os.kill(os.getpid(), 9)"):
        assert "efadv_query_device refused (EOPNOTSUPP)" in anyverbs("run", "--check", *python(probe + end)).stderr


@pytest.mark.parametrize(
    "rule",
    [
        "FAIL=enomem, CALL=IBV_REG_MR, NTH=2nd",
        "fail=12 call=ibv_create_*|rdma_connect share=0.5",
        "fail=ENOTSUP call=ibv_create_qp_ex",
        "status=IBV_WC_RNR_RETRY_EXC_ERR opcode=IBV_WR_RDMA_WRITE|send qp=0x1A2b",
        "status=loc_len op=recv",
        "bandwidth=1.5GiB/s; bandwidth=10Gbps; delay=250us from=0 until=1.5s;",
        "port_down=2min device=any_0",
        "reject call=rdma_listen; timeout",
    ],
)
def test_ordinary_spellings_are_accepted(anyverbs, rule):
    assert anyverbs("run", "--fault", rule, "true").returncode == 0


@pytest.mark.parametrize(
    ("rule", "place", "remedy"),
    [
        ("drp", "drp", "Did you mean 'drop'?"),
        ("nth=3", "nth=3", "has no action"),
        ("drop delay=1s", "delay=1s", "one action"),
        ("fail=ENOMEM", "fail=ENOMEM", "say which call"),
        ("fail=ENOMEM call=ibv_regmr", "ibv_regmr", "Did you mean 'ibv_reg_mr'?"),
        ("fail=EIO call=ibv_post_send", "ibv_post_send", "use status="),
        ("status=SUCCESS", "SUCCESS", "an error status"),
        ("delay=5", "5", "with its unit"),
        ("delay=11min", "11min", "up to 10min"),
        ("drop share=5", "5", "up to 100%"),
        ("drop nth=0", "0", "from 1"),
        ("drop nth=1 nth=2", "nth=2", "twice"),
        ("drop after=2s", "2s", "use from="),
        ("drop from=2s until=1s", "until=1s", "later than"),
        ("drop op=recv", "op=recv", "only status="),
        ("drop call=ibv_reg_mr", "call=ibv_reg_mr", "Select them with op="),
        ("drop 1%", "1%", "share=1%"),
        ("drop op=send,write", "write", "op=send|write"),
        ("reject qp=1", "qp=1", "does not apply"),
        ("drop qp=0x1000000", "0x1000000", "24-bit"),
    ],
)
def test_mistyped_rule_is_refused_at_its_place_before_the_program_starts(anyverbs, rule, place, remedy):
    result = anyverbs("run", "--fault", "drop", "--fault", rule, "echo", "started")
    assert (result.returncode, result.stdout) == (2, "")
    message, shown, pointer = result.stderr.splitlines()[:3]
    assert remedy in message
    assert shown[pointer.index("^") : len(pointer)] == place


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (["--fault", "kill device=mlx5_0"], "there is only any_0"),
        (["--fault", "drop;" * 65], "at most 64 rules"),
        (["--fault", ""], "rule"),
        (["--memlock", "64 pages"], "such as 65536, 64K or 8MiB"),
        (["--ignore", "leaks"], "Did you mean 'leak'?"),
        (["--report", "/no/such/folder/report"], "Name a file that you can write"),
    ],
)
def test_other_mistakes_are_refused(anyverbs, words, remedy):
    result = anyverbs("run", *words, "true")
    assert result.returncode == 2
    assert remedy.lower() in result.stderr.lower()
