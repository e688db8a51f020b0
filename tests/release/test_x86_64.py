"""Each artefact, outside the checkout and under a path with a space."""

import shutil
import subprocess
import tarfile

import pytest
from main_job import attempt, check_bench, check_perftest, check_two_hosts

from release import supplies
from release.supplies import ROOT, run
from release.targets import OTHER_COMPILERS, X86_64

# A card would want a privilege for this.
SCRIPT_WITH_ADVICE = """
import os
os.environ["ANYVERBS_LINK"] = "ethernet"
import anyverbs as av
domain = av.ProtectionDomain(av.Device())
av.QueuePair(domain, av.CompletionQueue(domain.device), transport=av.Transport.RAW_PACKET)
"""


def check_launcher(launcher, home):
    check_perftest([launcher], home)
    check_two_hosts([launcher])
    check_bench([launcher])


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13", "3.14"])
def test_a_wheel(artefact, version, tmp_path):
    folder, home = artefact("*_x86_64.whl").parent, tmp_path / "with space"
    run(supplies.python(version), "-m", "venv", home)
    only_python = {"PATH": str(home / "bin")}  # So, no compiler.
    subprocess.run(["pip", "install", "--no-index", "--find-links", folder, "anyverbs"], env=only_python, check=True)
    example = shutil.copy(ROOT / "examples/python/hello.py", tmp_path)
    assert "arrived over" in attempt(home / "bin/python", example).stdout
    check_launcher(home / "bin/anyverbs", home)


def test_advice_reaches_the_user_of_a_wheel_with_a_suppression_that_lasts(artefact, tmp_path):
    python = supplies.python("3.14")
    run(python, "-m", "pip", "install", "--no-index", "--target", tmp_path, artefact("*-abi3-*_x86_64.whl"))
    (tmp_path / "job.py").write_text(SCRIPT_WITH_ADVICE)
    result = attempt(tmp_path / "anyverbs/bin/anyverbs", "run", "--check", "--", python, tmp_path / "job.py")
    assert ":^_native.abi3.so$  # In a file for --suppress" in result.stderr


def test_a_wheel_on_the_oldest_glibc(artefact, tmp_path):
    python = supplies.python("3.11")
    run(python, "-m", "pip", "install", "--no-index", "--target", tmp_path, artefact("*-cp311-*_x86_64.whl"))
    libraries = X86_64.sysroot() / "lib64"
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", f"{libraries}:{python.parents[1] / 'lib'}"]
    result = attempt(*loader, python, shutil.copy(ROOT / "tests/release/pinned_pages.py", tmp_path))
    assert result.stdout == "glibc 2.28 kept\n", result.stderr


@pytest.fixture(params=["archive", "deb"])
def prefix(request, artefact, tmp_path):
    home = tmp_path / "with space"
    if request.param == "deb":
        run("dpkg-deb", "--extract", artefact("*_amd64.deb"), home)
        return home / "usr"
    with tarfile.open(artefact("*-linux-x86_64.tar.gz")) as archive:
        archive.extractall(home)
    (top,) = home.iterdir()
    return top


def test_a_package(prefix, tmp_path):
    check_launcher(prefix / "bin/anyverbs", prefix)
    assert (prefix / "share/man/man1").is_dir()
    notices = {path.name for path in (prefix / "share/doc/anyverbs/third-party").iterdir()}
    assert notices == {"fmt", "CLI11", "libdeflate", "libbacktrace"}

    source, binary = shutil.copytree(ROOT / "examples/cpp", tmp_path / "source"), tmp_path / "binary"
    run("cmake", "-S", source, "-B", binary, "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", binary, "--target", "hello")
    assert attempt(binary / "hello").stdout.startswith("The sum is 500500")


def test_apt_accepts_the_debian_package(artefact):
    assert "Inst anyverbs " in run("apt-get", "install", "--simulate", "--reinstall", artefact("*_amd64.deb"))


@pytest.mark.parametrize("target", OTHER_COMPILERS, ids=lambda target: target.name)
def test_another_compiler(target):
    build = supplies.WORK / target.name
    if not (build / "bin/anyverbs").exists():
        pytest.skip("`./dev release compilers` has not run")
    check_launcher(build / "bin/anyverbs", build)
