"""`anyverbs run` becomes the program and changes nothing else about it."""

import itertools
import os
import shutil
import signal
import subprocess

import pytest


def test_exit_status_and_signal_pass_through(anyverbs):
    assert anyverbs("run", "sh", "-c", "exit 42").returncode == 42
    assert anyverbs("run", "sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM


def test_no_process_stands_between(anyverbs):
    assert anyverbs.output("run", "sh", "-c", "echo $PPID") == f"{os.getpid()}\n"


def test_terminal_passes_through(anyverbs):
    controller, terminal = os.openpty()
    with os.fdopen(controller), os.fdopen(terminal):
        assert anyverbs.output("run", "tty", stdin=terminal) == os.ttyname(terminal) + "\n"


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_arguments_arrive_untouched(anyverbs, separator):
    words = ["--help", "--link", "--", "", "[a,b]", "two words", "%%", "run"]
    assert anyverbs.output("run", *separator, "printf", r"%s\n", *words).splitlines() == words


def test_program_that_cannot_start(anyverbs, tmp_path):
    script = tmp_path / "script"
    script.write_text(f"#!{tmp_path}/absent\n")

    def failure(program):
        result = anyverbs("run", program)
        return result.returncode, result.stderr.removeprefix(f"anyverbs: cannot run '{program}': ")

    assert failure("no-such-program") == (127, "command not found. Install it, or give its path.\n")
    assert failure(script) == (126, "Permission denied\n")
    script.chmod(0o755)
    assert failure(script) == (127, "its interpreter does not exist.\n")


def test_existing_preload_stays_first(anyverbs):
    preload = anyverbs.output("run", "printenv", "LD_PRELOAD", env={"LD_PRELOAD": "libm.so.6 libdl.so.2"})
    assert preload.startswith("libm.so.6:libdl.so.2:/")


def test_nested_runs_do_not_pile_up(anyverbs):
    show = ["printenv", "LD_PRELOAD", "ASAN_OPTIONS"]
    assert anyverbs.output("run", anyverbs.path, "run", *show) == anyverbs.output("run", *show)


def test_children_inherit_the_device(anyverbs, build):
    assert anyverbs.output("run", "sh", "-c", '"$0"; true', build / "tests/cli/first-device-plain") == "any_0\n"


def test_program_that_opens_no_device_gets_no_thread_or_descriptor(anyverbs):
    command = ["sh", "-c", "ls /proc/$$/task | wc -l; ls /proc/self/fd"]
    bare = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert anyverbs.output("run", *command) == bare


def test_address_sanitizer_starts_and_still_finds_bugs(anyverbs, build):
    # GCC 12's sanitizer cannot always start under the address randomisation of recent kernels.
    fixed_layout = ["setarch", "-R"] if anyverbs("run", "setarch", "-R", "true").returncode == 0 else []
    command = ["run", *fixed_layout, build / "tests/cli/first-device-asan"]
    assert anyverbs.output(*command) == "any_0\n"
    result = anyverbs(*command, "misbehave", env={"ASAN_OPTIONS": "exitcode=77"})
    assert result.returncode == 77
    assert "heap-use-after-free" in result.stderr


@pytest.mark.parametrize("gdb_outside", [False, True])
def test_gdb_stops_in_a_verb(anyverbs, build, gdb_outside):
    gdb = ["gdb", "-nx", "-batch", "-iex", "set debuginfod enabled off", "-ex", "set breakpoint pending on"]
    gdb += ["-ex", "tbreak ibv_get_device_list", "-ex", "run", "-ex", "backtrace", "-ex", "continue", "--args"]
    launcher = [anyverbs.path, "run", "--"]
    anyverbs.path, *words = gdb + launcher if gdb_outside else launcher + gdb
    text = anyverbs(*words, build / "tests/cli/first-device-plain").stdout
    assert "first_device.cpp" in text
    assert "any_0" in text
    assert "exited normally" in text


@pytest.fixture
def installed(build, tmp_path):
    subprocess.run(["cmake", "--install", build, "--prefix", tmp_path / "first"], check=True, capture_output=True)
    return tmp_path / "first"


def test_installation_can_be_moved_and_linked_to(anyverbs, build, installed, tmp_path):
    moved = installed.rename(tmp_path / "second")
    anyverbs.path = tmp_path / "link"
    anyverbs.path.symlink_to(moved / "bin/anyverbs")
    assert anyverbs.output("run", build / "tests/cli/first-device-plain") == "any_0\n"
    assert anyverbs.output("run", "cat", "/sys/class/infiniband/any_0/ports/1/lid") == "0x1\n"
    maps = anyverbs.output("run", "cat", "/proc/self/maps")
    assert f"{moved}/lib/anyverbs/libanyverbs-nic.so" in maps
    assert str(build) not in maps


def test_installation_has_no_symbolic_link_and_can_be_linked_against(installed, tmp_path):
    assert [path for path in installed.rglob("*") if path.is_symlink()] == []
    libraries = installed / "lib/anyverbs"
    link = ["ld", "-shared", "--trace", f"-L{libraries}", "-libverbs", "-o", tmp_path / "linked.so"]
    assert f"{libraries}/libibverbs.so.1" in subprocess.check_output(link, text=True)


def test_command_copied_without_its_libraries(anyverbs, tmp_path):
    anyverbs.path = shutil.copy(anyverbs.path, tmp_path)
    result = anyverbs("run", "true")
    assert result.returncode == 1
    assert "lib/anyverbs/ together" in result.stderr


@pytest.mark.parametrize("option", ["--pcap", "--report", "--counters"])
def test_an_output_never_replaces_another_file(anyverbs, tmp_path, option):
    program = tmp_path / "program"
    shutil.copy("/bin/true", program)
    before = program.read_bytes()
    result = anyverbs("run", "--check", option, program, "true")
    assert (result.returncode, program.read_bytes()) == (2, before)
    assert f"{option} cannot be '{program}', which holds something else" in result.stderr


@pytest.mark.parametrize("option", ["--report", "--counters"])
def test_an_output_never_changes_other_json(anyverbs, tmp_path, option):
    settings = tmp_path / "settings.json"
    settings.write_text('{"name": "mine"}')
    assert (anyverbs("run", option, settings, "true").returncode, settings.read_text()) == (2, '{"name": "mine"}')


@pytest.mark.parametrize("options", list(itertools.combinations(["--pcap", "--report", "--counters"], 2)), ids="".join)
def test_two_outputs_cannot_share_a_file(anyverbs, tmp_path, options):
    result = anyverbs("run", options[0], "output", options[1], "./output", "true", cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "Give each its own file" in result.stderr


@pytest.mark.parametrize("option", ["--pcap", "--report", "--counters"])
def test_a_pipe_without_a_reader_is_refused(anyverbs, tmp_path, option):
    os.mkfifo(tmp_path / "pipe")
    result = anyverbs("run", option, tmp_path / "pipe", "true")
    assert result.returncode == 2
    assert "nothing reads from it" in result.stderr


def test_a_mistyped_command_keeps_the_last_report(anyverbs, tmp_path):
    report = tmp_path / "report"
    report.write_text('{"severity":"advice"}\n')
    assert anyverbs("run", "--check", "--report", report, "no-such-program").returncode == 127
    assert report.read_text() != ""
    assert anyverbs("run", "--check", "--report", report, "true").returncode == 0
    assert report.read_text() == ""


def test_an_unquoted_fault_rule_is_recognised(anyverbs):
    assert "in quotes" in anyverbs("run", "--fault", "status=RETRY_EXC_ERR", "nth=100", "--", "true").stderr
