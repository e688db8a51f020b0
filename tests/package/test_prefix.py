"""`cmake --install`. tests/api/test_package.py builds programs against the result."""

import subprocess

import pytest
from main_job import attempt, check_bench, check_perftest


@pytest.fixture
def prefix(build, tmp_path):
    subprocess.run(["cmake", "--install", build, "--prefix", tmp_path / "first"], stdout=subprocess.DEVNULL, check=True)
    return tmp_path / "first"


def test_it_works_where_it_was_put_and_after_a_move(prefix):
    check_perftest([prefix / "bin/anyverbs"], prefix)
    moved = prefix.rename(prefix.with_name("moved"))
    link = moved.with_name("link")
    link.symlink_to(moved / "bin/anyverbs")
    check_perftest([link], moved)
    check_bench([link])


def test_a_space_in_the_prefix_stops_only_preloading(prefix):
    command = prefix.rename(prefix.with_name("with space")) / "bin/anyverbs"
    check_bench([command])
    refused = attempt(command, "run", "true")
    assert refused.returncode == 1
    assert "LD_PRELOAD cannot hold a space" in refused.stderr
