"""Builds the sdist, and everything else from that. All artefacts for one machine share a build folder."""

import shutil
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

from release import supplies
from release.supplies import ROOT, WORK, run, say
from release.targets import Target

DIST = ROOT / "dist"
SOURCE = WORK / "source"
# The second serves all later versions too.
WHEEL_PYTHONS = ("3.11", "3.12")


def _publish(file: Path) -> Path:
    DIST.mkdir(exist_ok=True)
    say(f"made dist/{file.name}")
    return Path(shutil.copyfile(file, DIST / file.name))


def make_sdist() -> None:
    """Also unpacks it into SOURCE. A file that has not changed keeps its date, so that it is not compiled again."""
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder)
        (made,) = Path(folder).iterdir()
        sdist = _publish(made)
    stale = {path for path in SOURCE.rglob("*") if path.is_file()}
    with tarfile.open(sdist) as archive:
        for member in archive:
            if (file := archive.extractfile(member)) is None:
                continue
            path, contents = SOURCE / member.name.partition("/")[2], file.read()
            if path not in stale or path.read_bytes() != contents:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(contents)
                path.chmod(member.mode)
            stale.discard(path)
    for path in stale:
        path.unlink()


def _fresh_configuration(target: Target) -> Path:
    folder = WORK / target.name
    # With the second, scikit-build-core would see another Python, and delete the compiled objects.
    for name in ("CMakeCache.txt", ".skbuild-info.json"):
        (folder / name).unlink(missing_ok=True)
    return folder


def _builder(version: str) -> Path:
    """That version of Python, with what pyproject.toml needs to build."""
    python = supplies.python(version)
    pins = [f"{name}=={metadata.version(name)}" for name in ("nanobind", "scikit-build-core")]
    run(python, "-m", "pip", "install", "--quiet", *pins)
    return python


def make_wheel(target: Target, version: str) -> None:
    say(f"building the {target.machine} wheel for Python {version}")
    settings = {"build-dir": _fresh_configuration(target), "cmake.toolchain-file": target.toolchain_file()}
    options = [f"--config-settings={name}={value}" for name, value in settings.items()]
    # Python's headers are the same for both machines.
    machine = {
        "_PYTHON_HOST_PLATFORM": f"linux-{target.machine}",
        "SETUPTOOLS_EXT_SUFFIX": f".cpython-{version.replace('.', '')}-{target.machine}-linux-gnu.so",
    }
    pip = [_builder(version), "-m", "pip"]
    with tempfile.TemporaryDirectory() as folder:
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", *options, "--wheel-dir", folder, SOURCE, env=machine)
        (made,) = Path(folder).iterdir()
        # It has no library to graft in, so auditwheel only has to agree with the tag, which the tests see to.
        run(sys.executable, "-m", "wheel", "tags", "--remove", "--platform-tag", target.wheel_platform, made)
        _publish(*Path(folder).iterdir())


def compile_with_cmake(target: Target) -> Path:
    """Gives the build folder, which has the shape of an installation."""
    say(f"building for {target.name} with CMake")
    build = _fresh_configuration(target)
    options = [f"--toolchain={target.toolchain_file()}", "-DCMAKE_BUILD_TYPE=Release", "-DBUILD_TESTING=OFF"]
    run("cmake", "-S", SOURCE, "-B", build, "-G", "Ninja", *options)
    run("cmake", "--build", build, "--", "-k0")
    return build


def make_packages(target: Target) -> None:
    """The Debian package and the archive."""
    build = compile_with_cmake(target)
    with tempfile.TemporaryDirectory() as folder:
        run("cpack", "--config", build / "CPackConfig.cmake", "-G", "DEB;TGZ", "-B", folder, cwd=Path(folder))
        for made in Path(folder).glob("anyverbs*"):
            _publish(made)
