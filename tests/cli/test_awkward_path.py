"""An installation whose path has a space or a colon, which LD_PRELOAD cannot hold."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="module", params=["with space", "with:colon"])
def prefix(request, build, tmp_path_factory):
    first = tmp_path_factory.mktemp("installed") / "first"
    subprocess.run(["cmake", "--install", build, "--prefix", first], check=True, capture_output=True)
    yield first.rename(first.with_name(request.param))
    shutil.rmtree(first.parent)


@pytest.fixture
def anyverbs(anyverbs, prefix, tmp_path):
    anyverbs.path = prefix / "bin/anyverbs"
    anyverbs.environment["TMPDIR"] = str(tmp_path)
    return anyverbs


@pytest.fixture
def client(build):
    return build / "tests/cli/first-device-plain"


def link_of(anyverbs, **variables):
    return Path(anyverbs.output("run", "printenv", "LD_PRELOAD", env=variables).split(":")[0]).parents[2]


def test_program_sees_the_device(anyverbs, client):
    assert anyverbs.output("run", client) == "any_0\n"
    assert anyverbs.output("run", "cat", "/sys/class/infiniband/any_0/ports/1/lid") == "0x1\n"
    assert anyverbs("doctor").returncode == 0


def test_grandchild_with_no_descriptors_and_another_library_path(anyverbs, client, tmp_path):
    (tmp_path / "libibverbs.so.1").write_text("Loading this would fail.")
    script = "import subprocess, sys; subprocess.run(sys.argv[1:], close_fds=True, cwd='/', check=True)"
    shell = ["sh", "-c", 'LD_LIBRARY_PATH=$1:$LD_LIBRARY_PATH "$0"', client, tmp_path]
    assert anyverbs.output("run", sys.executable, "-c", script, *shell) == "any_0\n"


@pytest.mark.parametrize("options", [[], ["--check"]], ids=["replaced", "supervised"])
def test_descendant_that_outlives_the_launcher(anyverbs, client, options):
    command = [anyverbs.path, "run", *options, "sh", "-c", 'exec 3<&0; (read -r go <&3; "$0") &', client]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=anyverbs.environment, text=True, **pipes) as launcher:
        assert launcher.wait(60) == 0
        assert launcher.communicate("go\n", timeout=60)[0] == "any_0\n"


def test_remote_shell(anyverbs, prefix, client):
    assert anyverbs.output("run", "--host", "0", prefix / "bin/anyverbs-ssh", "host1", client) == "any_0\n"


def test_libfabric_finds_the_provider(anyverbs, prefix):
    if not (prefix / "lib/anyverbs/libanyverbs-fi.so").exists() or not shutil.which("fi_info"):
        pytest.skip("the provider is not built, or libfabric-bin is not installed")
    assert "anyverbs:" in anyverbs("run", "fi_info", "--list").stdout


def test_runs_share_one_link(anyverbs, prefix, tmp_path):
    show = ["printenv", "LD_PRELOAD", "FI_PROVIDER_PATH"]
    assert anyverbs("run", anyverbs.path, "run", *show).stdout == anyverbs("run", *show).stdout
    assert [link.readlink() for link in tmp_path.glob("*/*")] == [prefix]


def test_other_users_can_follow_the_link_but_not_change_it(anyverbs, tmp_path):
    anyverbs.output("run", "true", umask=0o077)
    assert [folder.stat().st_mode & 0o777 for folder in tmp_path.iterdir()] == [0o711]


@pytest.mark.parametrize("fault", ["writable", "symbolic", "foreign", "misleading"])
def test_unsafe_folder_or_wrong_link_is_passed_over(anyverbs, prefix, tmp_path, fault):
    first = link_of(anyverbs)
    if fault == "writable":
        first.parent.chmod(0o777)
    elif fault == "symbolic":
        first.parent.symlink_to(first.parent.rename(tmp_path / "elsewhere"))
    elif fault == "foreign":
        if os.geteuid() != 0:
            pytest.skip("only root can give a folder away")
        os.chown(first.parent, 12345, -1)
    else:
        first.unlink()
        first.symlink_to(tmp_path)
    second = link_of(anyverbs)
    assert (second.parent != first.parent, second.parents[1], second.readlink()) == (True, tmp_path, prefix)


@pytest.mark.parametrize("name", ["absent", "another space", "open/below", "foreign", "$LIB"])
def test_unfit_tmpdir_gives_way_to_tmp(anyverbs, tmp_path, name):
    if name != "absent":
        (tmp_path / name).mkdir(parents=True)
    if name == "open/below":
        (tmp_path / "open").chmod(0o777)
    if name == "foreign":
        if os.geteuid() != 0:
            pytest.skip("only root can give a folder away")
        os.chown(tmp_path / name, 12345, -1)
    link = link_of(anyverbs, TMPDIR=str(tmp_path / name))
    link.unlink()
    assert link.parents[1] == Path("/tmp").resolve()


def test_the_link_is_as_open_to_other_users_as_the_installation(anyverbs, prefix):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        anyverbs.path = shutil.copytree(prefix, Path(folder, prefix.name), symlinks=True) / "bin/anyverbs"
        link = link_of(anyverbs)
    link.unlink()
    assert link.parents[1] == Path("/tmp").resolve()


def test_no_place_for_the_link_is_explained(anyverbs, prefix, tmp_path):
    script = 'mount --rbind /tmp /tmp && mount -o remount,bind,ro /tmp && exec "$@"'
    command, anyverbs.path = anyverbs.path, "unshare"
    read_only = ["--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if anyverbs(*read_only, "true").returncode != 0:
        pytest.skip("no mount namespace can be made")
    result = anyverbs(*read_only, command, "run", "echo", "started", env={"TMPDIR": str(tmp_path / "absent")})
    assert (result.returncode, result.stdout) == (1, "")
    for part in (str(prefix), "absent (No such file or directory) or /tmp (Read-only file system)", "Set TMPDIR"):
        assert part in result.stderr
