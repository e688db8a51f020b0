"""Installs clients on first use, and keeps them under build/stacks for later runs."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import readable_by_ordinary_user

BUILD = Path(__file__).resolve().parents[3] / "build"
CACHE = BUILD / "stacks"


@contextlib.contextmanager
def alone(lock):
    """Several runs may share a checkout."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def is_installed(debian_package):
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", debian_package]
    return subprocess.run(query, capture_output=True, text=True, check=False).stdout.startswith("installed")


class Packages:
    """A missing installer skips the test. An installer that fails, fails it."""

    def __init__(self, outside, stage):
        self.outside = outside
        self.stage = stage

    def pip(self, name, *requirements, dependencies=False):
        """Returns a virtual environment. It holds only what is listed, unless `dependencies` is set."""
        options = ["--quiet", "--only-binary=:all:", "--no-compile", *([] if dependencies else ["--no-deps"])]

        def install(folder):
            pip = self._pip_itself()
            self._run(sys.executable, "-m", "venv", "--without-pip", folder)
            self._run(pip, "--python", folder / "bin/python", "install", *options, *requirements)

        return self._readable(self._cached(name, [sys.version, *options, *requirements], install))

    def conda(self, name, *specifications):
        """Returns the prefix of a conda-forge environment."""

        def install(folder):
            tool = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
            if not tool:
                pytest.skip(f"{name} comes from conda-forge, and there is no micromamba, mamba or conda")
            channel = ["--override-channels", "--channel", "conda-forge"]
            self._run(tool, "create", "--quiet", "--yes", "--prefix", folder, *channel, *specifications)

        return self._readable(self._cached(name, specifications, install))

    def debian(self, *names):
        """Installs into the system, as ./dev does."""
        if not shutil.which("apt-get") or not shutil.which("dpkg-query"):
            pytest.skip(f"this needs Debian's {' '.join(names)}, and there is no apt-get")
        if not (missing := [name for name in names if not is_installed(name)]):
            return
        as_root = [] if os.getuid() == 0 else ["sudo", "--non-interactive"]
        if as_root and not (shutil.which("sudo") and self.outside.run(*as_root, "true")[0] == 0):
            pytest.skip(f"packages are missing. As root: apt-get install {' '.join(missing)}")
        apt = [*as_root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
        with alone(BUILD / "packages.lock"):
            self._run(*apt, "update")
            self._run(*apt, "install", "--yes", "--no-install-recommends", *missing)

    def _pip_itself(self):
        """One pip serves every environment, since making one takes longer than most installations."""

        def install(folder):
            if self.outside.run(sys.executable, "-m", "venv", folder)[0] != 0:
                pytest.skip("this Python cannot make an environment with pip. On Debian, install python3-venv")

        return self._cached("pip", [sys.version], install) / "bin/pip"

    def _cached(self, name, contents, install):
        folder = CACHE / name
        stamp, wanted = folder / "installed", "\n".join(contents)
        with alone(CACHE / f"{name}.lock"):
            if not stamp.exists() or stamp.read_text() != wanted:
                shutil.rmtree(folder, ignore_errors=True)
                install(folder)
                stamp.write_text(wanted)
        return folder

    def _readable(self, folder):
        if readable_by_ordinary_user(folder / "installed"):
            return folder
        copy = self.stage / f"packages-{folder.name}"
        if not copy.exists():
            same_disk = folder.stat().st_dev == self.stage.stat().st_dev
            subprocess.run(["cp", "--archive", *(["--link"] if same_disk else []), folder, copy], check=True)
            subprocess.run(["chmod", "-R", "a+rX", copy], check=True)
        return copy

    def _run(self, *command):
        status, output = self.outside.run(*command)
        if status != 0:
            pytest.fail(f"status {status} from {' '.join(map(str, command))}\n{output[-4000:]}", pytrace=False)
