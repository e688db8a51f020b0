"""The aarch64 artefacts under QEMU, among Debian's own aarch64 programs."""

import re
import shutil
import subprocess
import tarfile
import zipfile

import pytest
from main_job import attempt, check_two_hosts
from virtual_machine import run_in_machine

from release import supplies
from release.supplies import ROOT, run
from release.targets import AARCH64

PACKAGES = [
    *("perftest", "python3", "dash", "coreutils", "libgtest-dev", "libgmock-dev", "libfabric-dev"),
    *("libibverbs-dev", "librdmacm-dev", "libfmt-dev", "libcli11-dev", "libdeflate-dev"),
]
# qemu-user stands in for the kernel's madvise, mprotect, brk and shmdt, and aborts in the child of a threaded fork.
BEYOND_QEMU = [
    *("Fork.ChildOpensItsOwnDeviceAndConnectsToItsParent", "Regions.ReadOnlyPrivateMemory"),
    *("OnDemand.AbsentPagesFailTheRequestNotTheProcess", "OnDemand.PagesComeOnlyWithUseOrAdvice"),
    *("Pinning.DetachedSegmentIsKept", "Pinning.FreedBlocksThatGoBackToTheKernelAreKept"),
    *("Pinning.ProtectionDisturbsNothing", "Pinning.RegistrationMakesEveryPagePresent", "Pinning/*/SeveralMappings"),
]


@pytest.fixture(scope="module")
def system():
    return supplies.debian("system-aarch64", "arm64", *PACKAGES, dependencies=True)


@pytest.fixture(scope="module")
def emulator(system):
    """What goes before a command."""
    return ["env", f"QEMU_LD_PREFIX={system}", f"QEMU_EXECVE={supplies.qemu()}", supplies.qemu()]


@pytest.fixture(scope="module")
def archive(artefact, tmp_path_factory):
    home = tmp_path_factory.mktemp("archive")
    with tarfile.open(artefact("*-linux-aarch64.tar.gz")) as opened:
        opened.extractall(home)
    return next(home.iterdir())


def test_the_debian_package_runs_perftest_between_two_hosts(artefact, emulator, system, tmp_path):
    run("dpkg-deb", "--extract", artefact("*_arm64.deb"), tmp_path)
    check_two_hosts([*emulator, tmp_path / "usr/bin/anyverbs"], system)


@pytest.mark.parametrize("tool", ["ib_send_lat", "ib_write_bw", "ib_read_bw", "ib_atomic_lat"])
def test_the_archive_runs_perftest(emulator, system, archive, tool):
    script = f"""
        tool="{system}/usr/bin/{tool} --rdma_cm --CPU-freq --iters 20"
        $tool >/dev/null & until $tool 127.0.0.1; do :; done; wait $!
    """
    result = attempt(*emulator, archive / "bin/anyverbs", "run", "--", system / "bin/dash", "-c", script)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"(?m)^ \d+ +20 ", result.stdout)


@pytest.mark.parametrize("abi", ["cp311", "abi3"])
def test_a_wheel(artefact, emulator, system, abi, tmp_path):
    with zipfile.ZipFile(artefact(f"*-{abi}-*_aarch64.whl")) as wheel:
        for entry in wheel.infolist():
            (tmp_path / wheel.extract(entry, tmp_path)).chmod(entry.external_attr >> 16 & 0o777 or 0o755)
    newer = abi == "abi3"
    home = supplies.conda("python-aarch64", "python=3.14", platform="linux-aarch64") if newer else system / "usr"
    example = shutil.copy(ROOT / "examples/python/hello.py", tmp_path)
    result = attempt(*emulator, home / "bin/python3", example)
    assert "arrived over" in result.stdout, result.stderr
    check_two_hosts([*emulator, tmp_path / "anyverbs/bin/anyverbs"], system)


def test_the_cpp_library(emulator, archive, tmp_path):
    options = [f"--toolchain={AARCH64.toolchain_file()}", f"-Danyverbs_DIR={archive}/lib/cmake/anyverbs"]
    run("cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path, "-GNinja", *options)
    run("cmake", "--build", tmp_path, "--target", "hello")
    runtime = next(AARCH64.sysroot().parents[1].glob("lib/gcc/*/*/libstdc++.so.6")).parent  # Debian's is too old.
    result = attempt(*emulator, "-E", f"LD_LIBRARY_PATH={runtime}", tmp_path / "hello")
    assert result.stdout.startswith("The sum is 500500"), result.stderr


@pytest.fixture(scope="module")
def verbs_suite(system):
    build = supplies.WORK / "tests-aarch64"
    settings = {
        "SYSTEM_NAME": "Linux",
        "SYSTEM_PROCESSOR": "aarch64",
        "SYSROOT": system,
        "CXX_COMPILER": "aarch64-linux-gnu-g++",
        "ASM_COMPILER": "aarch64-linux-gnu-gcc",
    }
    run("cmake", "-S", ROOT, "-B", build, "-GNinja", *(f"-DCMAKE_{name}={value}" for name, value in settings.items()))
    run("cmake", "--build", build, "--target", "verbs-tests")
    return build / "tests/verbs/verbs-tests"


def test_the_verbs_suite(emulator, archive, verbs_suite):
    suite = [verbs_suite, "--gtest_brief=1", f"--gtest_filter=-{':'.join(BEYOND_QEMU)}"]
    launcher = [archive / "bin/anyverbs", "run", "--quiet", "--fabric", archive.parent.name, "--"]
    subprocess.run([*emulator, *launcher, *suite], check=True, timeout=900)


def test_the_rest_of_the_verbs_suite_under_a_kernel(system, archive, verbs_suite, tmp_path):
    root = tmp_path / "root"
    shutil.copytree(archive, root / "anyverbs", symlinks=True)
    run("aarch64-linux-gnu-strip", "--strip-debug", "-o", root / "suite", verbs_suite)
    script = f"/anyverbs/bin/anyverbs run --quiet -- /suite --gtest_color=no '--gtest_filter={':'.join(BEYOND_QEMU)}'"
    assert "[  PASSED  ] 10 tests" in run_in_machine(root, system, script)
