"""The wheel, installed in a new environment, used from outside the checkout with nothing else on the PATH."""

import importlib.util
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import textwrap
import venv
import zipfile
from pathlib import Path

import pytest
from harness import ROOT
from package.main_job import check_bench, check_perftest

import anyverbs

pytestmark = pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="a sanitized build makes no wheel")


class Installation:
    def __init__(self, home, build):
        self.home = home
        pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
        options = ["--no-index", "--no-deps"]
        settings = [f"--config-settings=cmake.source-dir={Path(__file__).with_name('prebuilt')}"]
        make = [*pip, "wheel", *options, *settings, "--no-build-isolation", "--wheel-dir", home, ROOT]
        subprocess.run(make, check=True, env=os.environ | {"ANYVERBS_BUILD": str(build)})
        (self.wheel,) = home.glob("*.whl")
        venv.create(home / "env", symlinks=True)
        install = [*pip, "--python", home / "env/bin/python", "install", *options, self.wheel]
        subprocess.run(install, check=True, env={"PATH": os.defpath})
        shutil.copytree(ROOT / "examples/python", home / "examples")

    def run(self, *command, borrowing=None):
        """`borrowing` names a package of the present environment to put within reach."""
        environment = {"PATH": str(self.home / "env/bin"), "ANYVERBS_FABRIC": os.environ["ANYVERBS_FABRIC"]}
        if borrowing:
            environment["PYTHONPATH"] = str(Path(importlib.util.find_spec(borrowing).origin).parents[1])
        result = subprocess.run(command, cwd=self.home, env=environment, capture_output=True, text=True, timeout=100)
        assert (result.returncode, result.stderr) == (0, ""), result.stdout
        return result.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory, build):
    return Installation(tmp_path_factory.mktemp("wheel"), build)


def test_it_is_whole_and_needs_only_the_runtimes(installed):
    with zipfile.ZipFile(installed.wheel) as wheel:
        names = wheel.namelist()
        assert not any(stat.S_ISLNK(entry.external_attr >> 16) for entry in wheel.infolist())
        binaries = [
            wheel.extract(name, installed.home / "unpacked") for name in names if wheel.read(name)[:4] == b"\x7fELF"
        ]
    assert {"anyverbs/py.typed", "anyverbs/_native.pyi", "anyverbs/lib/anyverbs/libibverbs.so.1"} <= set(names)
    assert installed.wheel.name.startswith(f"anyverbs-{anyverbs.__version__}-")
    for binary in binaries:
        listing = subprocess.run(["readelf", "--dynamic", binary], capture_output=True, text=True, check=True).stdout
        needed = set(re.findall(r"Shared library: \[(.*)\]", listing)) - {Path(name).name for name in names}
        allowed = {"libc", "libm", "libgcc_s", "ld-linux"}
        assert {re.match(r"ld-linux|\w+", name)[0] for name in needed} <= allowed, binary


@pytest.mark.parametrize(
    ("example", "output"),
    [
        ("hello", r"\[0.0, 1.0, 4.0, 9.0, 16.0, 25.0, 36.0, 49.0\] arrived over the \w+ backend\n"),
        ("cm_read_write", r"client read: what is six times seven\?\nserver was written: 42\n"),
        ("dc_targets", "".join(f"target {n} holds: hello, target {n}\n" for n in range(3))),
        ("srd_messages", "reliable datagrams may arrive in any order\n"),
        ("kv_cache", "read 8 tensors, 4 MiB, all correct\n"),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_an_example(installed, example, output):
    borrowing = "numpy" if example == "kv_cache" else None
    assert re.fullmatch(output, installed.run("python", f"examples/{example}.py", borrowing=borrowing))


def test_the_command_runs_programs_on_the_software_nic(installed):
    assert installed.run("anyverbs", "devices").startswith("any_0\n")
    script = "import anyverbs; print(anyverbs.Device().port().link_layer)"
    assert installed.run("anyverbs", "run", "--link", "eth", "python", "-c", script) == "LinkLayer.ETHERNET\n"
    assert installed.run("anyverbs", "run", "--nic=efa", "--reorder", "python", "examples/srd_messages.py")
    assert "LC_CTYPE" not in installed.run("anyverbs", "run", shutil.which("env"))
    status = installed.run("anyverbs", "run", shutil.which("cat"), "/proc/self/status")
    assert int(re.search(r"SigIgn:\s*(\w+)", status)[1], 16) & 1 << (signal.SIGPIPE - 1) == 0


def test_the_main_job(installed):
    check_perftest([installed.home / "env/bin/anyverbs"], installed.home)
    check_bench([installed.home / "env/bin/anyverbs"])


def test_a_moved_environment(installed, tmp_path):
    # pip writes the interpreter's path into its scripts, so they do not survive a move. `python -m` does.
    moved = (installed.home / "env").rename(tmp_path / "moved")
    try:
        check_perftest([moved / "bin/python", "-m", "anyverbs"], moved)
        moved = moved.rename(tmp_path / "with space")
        check_bench([moved / "bin/python", "-m", "anyverbs"])
        assert "arrived over" in installed.run(moved / "bin/python", "examples/hello.py")
    finally:
        moved.rename(installed.home / "env")


def test_the_fixture_isolates_tests_and_clears_up_after_them(installed):
    (installed.home / "test_mine.py").write_text(
        textwrap.dedent("""
            import subprocess, sys
            import anyverbs, pytest

            leaked = {}

            @pytest.mark.parametrize("turn", range(2))
            def test_the_same_port(anyverbs_fabric, turn):
                assert anyverbs_fabric not in leaked and all(listener.closed for listener in leaked.values())
                leaked[anyverbs_fabric] = listener = anyverbs.listen("", 7471)
                script = "import anyverbs; anyverbs.connect('', 7471).send(b'child')"
                with subprocess.Popen([sys.executable, "-c", script]):
                    assert listener.accept(30).receive(30) == b"child"
            """)
    )
    with anyverbs.listen("", 7471):
        assert "2 passed" in installed.run("python", "-m", "pytest", "test_mine.py", borrowing="pytest")
