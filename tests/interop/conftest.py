import collections
import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import Fabric, ordinary_user
from network import enter_loopback_only_namespace
from outside import Outside
from verdicts import RELY_ON_MORE

from bench.ports import free_port


def pytest_addoption(parser):
    parser.addoption(
        "--inspect", choices=["check", "chaos"], action="append", default=[], help="run every client under this option"
    )
    parser.addoption("--findings", type=Path, metavar="FILE", help="collect the lines of every --report in this file")
    parser.addoption("--stacks", action="store_true", help="also run the clients that are slow to install or to run")


def pytest_configure(config):
    config.findings = []
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a cancelled run still ends its clients.
    config.outside = Outside()
    config.add_cleanup(config.outside.close)
    config.has_own_network = enter_loopback_only_namespace()


def pytest_report_header(config):
    network = "a namespace with only loopback" if config.has_own_network else "the host's loopback"
    return f"network: {network}; conda-forge clients: {os.environ.get('ANYVERBS_CONDA_ENV') or 'none'}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("heavy") and not item.config.getoption("stacks"):
        pytest.skip("left to ./dev interop --stacks")
    for name, reason in RELY_ON_MORE.items():
        if "chaos" in item.config.getoption("inspect") and name in item.name:
            pytest.skip(reason)


def pytest_terminal_summary(terminalreporter, config):
    if file := config.getoption("findings"):
        file.write_text("".join(f"{json.dumps(finding)}\n" for finding in config.findings))
    if config.getoption("inspect") and config.findings:
        terminalreporter.section("findings of --check")
        counts = collections.Counter("{severity} [{kind}] in {program}".format(**found) for found in config.findings)
        for what, count in sorted(counts.items()):
            terminalreporter.line(f"{count:5} {what}")


@pytest.fixture(scope="session")
def stage():
    """A folder that the ordinary user can read, which the checkout may not be."""
    with tempfile.TemporaryDirectory(prefix="interop-") as folder:
        Path(folder).chmod(0o755)
        previous = os.umask(0o022)
        yield Path(folder)
        os.umask(previous)


def copy_readable(source, target):
    shutil.copytree(source, target, symlinks=True)
    subprocess.run(["chmod", "-R", "a+rX", target], check=True)


@pytest.fixture(scope="session")
def launcher(stage):
    build = Path(os.environ.get("ANYVERBS_BUILD", "build/release"))
    if not (build / "bin/anyverbs").exists():
        pytest.exit(f"{build}/bin/anyverbs is missing; run ./dev build", returncode=2)
    for part in ("bin", "lib/anyverbs"):
        copy_readable(build / part, stage / part)
    return stage / "bin/anyverbs"


@pytest.fixture(scope="session")
def conda(stage):
    """The prefix of the conda-forge clients."""
    if not os.environ.get("ANYVERBS_CONDA_ENV"):
        pytest.skip("ANYVERBS_CONDA_ENV names no conda-forge environment")
    prefix = Path(os.environ["ANYVERBS_CONDA_ENV"]).resolve()
    if subprocess.run(["test", "-x", prefix / "bin/ibv_devinfo"], check=False, **ordinary_user()).returncode == 0:
        return prefix
    for part in ("bin", "lib"):
        copy_readable(prefix / part, stage / "conda" / part)
    return stage / "conda"


@pytest.fixture(params=["debian", "conda"])
def prefix(request):
    """Runs a test with each distribution's build of a client."""
    return Path("/usr") if request.param == "debian" else request.getfixturevalue("conda")


@pytest.fixture(scope="session")
def new_fabric(stage, launcher, pytestconfig):
    @contextlib.contextmanager
    def create():
        folder = Path(tempfile.mkdtemp(prefix=f"interop-{os.getpid()}-", dir=stage))
        if user := ordinary_user():
            os.chown(folder, user["user"], user["group"])
        with contextlib.closing(Fabric(launcher, folder)) as fabric:
            for option in pytestconfig.getoption("inspect"):
                fabric.inspect(option)
            try:
                yield fabric
            finally:
                pytestconfig.findings += fabric.findings()

    return create


@pytest.fixture
def fabric(new_fabric):
    with new_fabric() as fabric:
        yield fabric
        fabric.assert_no_false_alarm()


@pytest.fixture(params=["infiniband", "ethernet"])
def link(request, fabric):
    """Runs a test on each link type."""
    fabric.link = request.param
    return request.param


@pytest.fixture
def port():
    return free_port()
