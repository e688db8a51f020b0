"""What the binaries of each artefact ask of the machine that runs them."""

import re
import shutil
import sys

import pytest

from release.supplies import run

WHEELS = [f"*-{abi}-manylinux_2_28_{machine}.whl" for abi in ("cp311", "abi3") for machine in ("x86_64", "aarch64")]
PACKAGES = ["*-linux-x86_64.tar.gz", "*-linux-aarch64.tar.gz", "*_amd64.deb", "*_arm64.deb"]
# Those of the oldest glibc, and of the libstdc++ that the Debian packages recommend.
OF_X86_64 = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 30), "CXXABI": (1, 3, 13)}
OF_AARCH64 = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 33), "CXXABI": (1, 3, 15)}


@pytest.mark.parametrize("pattern", WHEELS)
def test_auditwheel_agrees_with_the_tag(artefact, pattern):
    verdict = " ".join(run(sys.executable, "-m", "auditwheel", "show", artefact(pattern)).split())
    found = re.search(r'is consistent with the following platform tag: "manylinux_2_(\d+)_', verdict)
    assert found and int(found[1]) <= 28, verdict


@pytest.mark.parametrize("pattern", WHEELS + PACKAGES)
def test_they_need_nothing_new_and_nothing_of_the_builder(artefact, pattern, tmp_path):
    if pattern.endswith(".deb"):
        run("dpkg-deb", "--extract", artefact(pattern), tmp_path)
    else:
        shutil.unpack_archive(artefact(pattern), tmp_path, "zip" if pattern.endswith(".whl") else None)
    binaries = [path for path in tmp_path.rglob("*") if path.is_file() and path.read_bytes()[:4] == b"\x7fELF"]
    assert binaries
    for binary in binaries:
        listing = run("readelf", "--dynamic", "--version-info", binary)
        assert set(re.findall(r"Library r(?:un)?path: \[(.*)\]", listing)) <= {"$ORIGIN"}, binary
        assert "libstdc++" not in listing or binary.name.startswith("libanyverbs.so"), binary
        newest = OF_AARCH64 if re.search("aarch64|arm64", pattern) else OF_X86_64
        for library, version in re.findall(rf"Name: ({'|'.join(newest)})_([\d.]+)", listing):
            assert tuple(map(int, version.split("."))) <= newest[library], (binary, library)
