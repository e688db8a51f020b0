"""Compilers, interpreters and libraries from conda-forge and Debian, kept under build/dist. None needs root."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build/dist"


class ReleaseError(Exception):
    pass


def say(text: str) -> None:
    print(f"release: {text}", file=sys.stderr, flush=True)


def run(*command: object, cwd: Path = ROOT, env: Mapping[str, str] | None = None) -> str:
    """Gives its output, which is otherwise shown only if it fails."""
    words = list(map(str, command))
    environment = {**os.environ, **(env or {})}
    result = subprocess.run(
        words, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    if result.returncode != 0:
        raise ReleaseError(f"{result.stdout}\n`{' '.join(words)}` ended with status {result.returncode}")
    return result.stdout


def _kept(name: str, packages: tuple[str, ...], install: Callable[[Path], object]) -> Path:
    folder, wanted = WORK / name, " ".join(packages)
    stamp = folder / "installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        say(f"installing {wanted} in {folder.relative_to(ROOT)}")
        shutil.rmtree(folder, ignore_errors=True)
        install(folder)
        stamp.write_text(wanted)
    return folder


def conda(name: str, *packages: str, platform: str = "linux-64") -> Path:
    tool = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if tool is None:
        raise ReleaseError("the compilers come from conda-forge. Install micromamba, mamba or conda")
    create = [tool, "create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
    machine = {"CONDA_SUBDIR": platform, "CONDA_OVERRIDE_GLIBC": "2.28"}
    return _kept(name, packages, lambda folder: run(*create, "--prefix", folder, *packages, env=machine))


def python(version: str) -> Path:
    """An interpreter, with its headers."""
    return conda(f"python-{version}", f"python={version}", "pip") / "bin/python"


def debian(name: str, architecture: str, *packages: str, dependencies: bool = False) -> Path:
    """Unpacks packages of this system's distribution, for any architecture, into a folder that stands for `/`."""

    def install(folder: Path) -> None:
        state = WORK / f"apt-{architecture}"
        archives = folder / "archives"
        for needed in (state / "lists/partial", archives / "partial"):
            needed.mkdir(parents=True, exist_ok=True)
        (state / "status").touch()
        settings = {
            "Dir::State": state,
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
            "Dir::Cache::archives": archives,
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "Debug::NoLocking": 1,
        }
        apt = ["apt-get", "--quiet", *(f"--option={key}={value}" for key, value in settings.items())]
        run(*apt, "update")
        fetch = ["install", "--yes", "--download-only", "--no-install-recommends"] if dependencies else ["download"]
        run(*apt, *fetch, *packages, cwd=archives)
        for archive in archives.glob("*.deb"):
            run("dpkg-deb", "--extract", archive, folder)
        shutil.rmtree(archives)
        for link in folder.rglob("*"):
            if link.is_symlink() and (target := link.readlink()).is_absolute():
                link.unlink()
                link.symlink_to(folder / target.relative_to("/"))

    return _kept(name, packages, install)


def qemu() -> Path:
    """qemu-user for aarch64. This build also emulates what a program executes, with no help from the kernel."""
    return conda("qemu", "qemu-execve-aarch64=10") / "bin/qemu-execve-aarch64"
