"""`cmake --install`. tests/api/test_package.py builds programs against the result."""

import subprocess

import pytest
from main_job import check_bench, check_perftest, check_two_hosts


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


@pytest.mark.parametrize("name", ["with space", "with:colon"])
def test_it_works_under_a_path_that_ld_preload_cannot_hold(prefix, tmp_path, name):
    moved = prefix.rename(prefix.with_name(name))
    launcher = ["env", f"TMPDIR={tmp_path}", moved / "bin/anyverbs"]
    check_perftest(launcher, moved)
    check_two_hosts(launcher)
    check_bench(launcher)
    check_bench([*launcher, "run", "--", launcher[-1]])
