"""The kit, unpacked somewhere else. A machine with hardware runs the kit itself, and skips these."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

BUILD = Path(os.environ["ANYVERBS_BUILD"])
ROOT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.skipif(
    any(Path("/sys/class/infiniband").glob("*")) or Path("/dev/nvidiactl").exists(), reason="this machine has hardware"
)


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("root")
    subprocess.run([sys.executable, ROOT / "kit/pack.py", BUILD, folder / "kit.tar.gz"], check=True)
    subprocess.run(["tar", "xf", "kit.tar.gz"], cwd=folder, check=True)
    return folder / "anyverbs-kit"


def counts_in(report, subject, suite):
    """Passed, failed, skipped and not run."""
    return [int(count) for count in re.search(rf"^{subject} +{suite} +(.*)$", report, re.MULTILINE)[1].split()]


def in_namespace(script, *arguments):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("user namespaces are forbidden here")
    return subprocess.run([*unshare, "sh", "-ec", script, "sh", *arguments], timeout=60, check=False)


def test_runs_in_a_root_file_system_that_has_nothing_else(kit):
    script = """
        cd "$1" && mkdir -p proc dev tmp && mount --rbind /proc proc && mount --rbind /dev dev
        exec unshare --root=. /anyverbs-kit/run --minutes 0.1 --report /bare.txt
    """
    assert in_namespace(script, kit.parent).returncode == 1
    report = (kit.parent / "bare.txt").read_text()
    assert "RDMA devices: none" in report
    assert "ran out of time" in report
    passed, failed, _, not_run = counts_in(report, "profile generic on infiniband", "endpoint")
    assert (passed > 0, failed, not_run) == (True, 0, 0)
    assert counts_in(report, "profile generic on infiniband", "verbs")[3] > 100


def test_reports_a_device_that_fails_where_its_profile_passes(kit, tmp_path):
    """The devices are only in sysfs, so no test can open them."""
    for name, state in (("up0", "4: ACTIVE"), ("down0", "1: DOWN")):
        port = tmp_path / "class/infiniband" / name / "ports/1"
        port.mkdir(parents=True)
        (port / "state").write_text(state + "\n")
        (port / "link_layer").write_text("Ethernet\n")
    script = 'mount --bind "$1/class" /sys/class && exec "$2/run" --minutes 0.1 --report "$1/report.txt"'
    assert in_namespace(script, tmp_path, kit).returncode == 1
    report = (tmp_path / "report.txt").read_text()
    assert re.search(r"down0: .* Not tested", report)
    assert re.search(r"up0: .* Compared with profile generic on ethernet", report)
    assert counts_in(report, "up0", "endpoint")[0] == 0
    assert re.search(r"^  endpoint Datagram\S+ fails on up0, and passes on its profile\n +\S", report, re.MULTILINE)


def test_an_interruption_still_gives_a_report(kit, tmp_path):
    settings = {**os.environ, "ANYVERBS_FAULT": "nonsense"}
    with subprocess.Popen([kit / "run"], cwd=tmp_path, env=settings, stderr=subprocess.PIPE, text=True) as run:
        assert "endpoint" in run.stderr.readline()
        run.send_signal(signal.SIGINT)
        assert run.wait(30) == 1
    report = (tmp_path / "anyverbs-report.txt").read_text()
    assert "was interrupted" in report
    assert "Failures: 0." in report


def test_says_at_once_that_it_cannot_write_its_report(kit, tmp_path):
    run = subprocess.run([kit / "run", "--report", tmp_path / "no/file"], capture_output=True, text=True, check=False)
    assert (run.returncode, "no/file: No such file or directory" in run.stderr) == (2, True)
