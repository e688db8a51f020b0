"""The Debian package, unpacked and never installed."""

import re
import shutil
import subprocess

import pytest
from main_job import check_bench, check_perftest

pytestmark = pytest.mark.skipif(
    not (shutil.which("dpkg-shlibdeps") and shutil.which("file")), reason="CPack needs dpkg-dev and file"
)


def output(*command, **arguments):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **arguments).stdout


@pytest.fixture(scope="module")
def package(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deb")
    output("cpack", "--config", build / "CPackConfig.cmake", "-B", folder, cwd=folder, umask=0o077)
    (made,) = folder.glob("anyverbs_*.deb")
    return made


@pytest.fixture(scope="module")
def root(package):
    output("dpkg-deb", "--raw-extract", package, package.with_name("root"))
    return package.with_name("root")


def test_it_runs_the_main_job(root):
    check_perftest([root / "usr/bin/anyverbs"], root)
    check_bench([root / "usr/bin/anyverbs"])


def test_it_depends_only_on_the_runtimes_of_c_and_cpp(package):
    depends = dict(re.findall(r"([^ ,]+) \((.*?)\)", output("dpkg-deb", "--field", package, "Depends")))
    assert set(depends) == {"libc6", "libgcc-s1", "libstdc++6"}


def test_it_neither_replaces_nor_shadows_rdma_core(package, root):
    assert output("dpkg-deb", "--field", package, "Provides", "Replaces", "Conflicts", "Breaks") == ""
    assert not (root / "DEBIAN/shlibs").exists()
    files = [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()]
    assert [name for name in files if "anyverbs" not in name and not name.startswith("DEBIAN/")] == []
    listing = subprocess.run(["/sbin/ldconfig", "-nNXv", root / "usr/lib"], capture_output=True, text=True, check=True)
    assert (re.findall(r"(\S+) -> ", listing.stdout), listing.stderr) == ([next(root.glob("usr/lib/*.so.*")).name], "")


def test_it_carries_the_licences_of_what_is_compiled_in(root):
    notices = {path.name: path.read_text() for path in (root / "usr/share/doc/anyverbs/third-party").iterdir()}
    assert set(notices) >= {"fmt", "CLI11", "libdeflate"}
    assert all("Copyright" in text for text in notices.values())


def test_root_owns_it_and_everyone_can_read_it(package):
    entries = {tuple(line.split()[:2]) for line in output("dpkg-deb", "--contents", package).splitlines()}
    assert entries == {(mode, "root/root") for mode in ("drwxr-xr-x", "-rwxr-xr-x", "-rw-r--r--")}
