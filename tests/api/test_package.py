"""The installed package, moved elsewhere, serves programs that are built outside the checkout."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples/cpp"
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("ANYVERBS_")}
ENVIRONMENT["ANYVERBS_FABRIC"] = f"package-{os.getpid()}"
SOFTWARE = {"ANYVERBS_BACKEND": "software"}
HELLO = "The sum is 500500, by any_0 (software).\n"


def attempt(*command, **variables):
    return subprocess.run(
        command, env=ENVIRONMENT | variables, capture_output=True, text=True, timeout=150, check=False
    )


def run(*command, **variables):
    result = attempt(*command, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    run("cmake", "--install", build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def examples(prefix):
    source, binary = shutil.copytree(EXAMPLES, prefix.parent / "source"), prefix.parent / "binary"
    flags = "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror -Wno-missing-field-initializers"
    run("cmake", "-S", source, "-B", binary, "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}", flags)
    run("cmake", "--build", binary)
    return binary


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("hello", HELLO),
        ("read_write", "WRITTEN BY ONE PROCESS, READ BY ANOTHER\n"),
        ("dc", "Target 0 got 100.\nTarget 1 got 200.\nTarget 2 got 300.\n"),
        ("srd", "in any order\n"),
    ],
)
def test_example(examples, name, output):
    assert run(examples / name, **SOFTWARE) == output


def test_example_needs_no_setting_and_links_to_no_verbs_library(examples):
    assert run(examples / "hello").startswith("The sum is 500500, by ")
    libraries = run("ldd", examples / "hello")
    assert "moved/lib/libanyverbs.so" in libraries
    assert "libibverbs" not in libraries


def test_example_takes_the_launchers_nic(build, examples):
    launcher = [build / "bin/anyverbs", "run", "--"]
    assert run(*launcher, examples / "hello") == HELLO
    refused = attempt(*launcher, examples / "hello", ANYVERBS_BACKEND="hardware")
    assert refused.returncode == 1
    assert "hardware was demanded, but this process runs on the software NIC" in refused.stderr


def test_library_without_its_nic_says_so(prefix, examples, tmp_path):
    for library in prefix.glob("lib/libanyverbs.so.*"):
        shutil.copy(library, tmp_path)
    result = attempt(examples / "hello", LD_LIBRARY_PATH=str(tmp_path), **SOFTWARE)
    assert result.returncode == 1
    assert f"the software NIC is in neither {tmp_path}/anyverbs" in result.stderr


def test_pkg_config(prefix, tmp_path):
    flags = run("pkg-config", "--cflags", "--libs", "anyverbs", PKG_CONFIG_PATH=str(prefix / "lib/pkgconfig"))
    run(
        "c++",
        "-std=c++20",
        shutil.copytree(EXAMPLES, tmp_path / "source") / "hello.cpp",
        "-o",
        tmp_path / "hello",
        *shlex.split(flags),
    )
    assert run(tmp_path / "hello", LD_LIBRARY_PATH=str(prefix / "lib"), **SOFTWARE) == HELLO
