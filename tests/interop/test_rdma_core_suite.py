"""rdma-core's own tests. They skip what a device lacks, so the passes are counted too."""

import re
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent
LEAST_PASSES = 135
TIME_LIMIT_S = 400


@pytest.fixture(scope="module")
def results(stage, new_fabric):
    """For each link type, the outcome and the reason of each test."""
    runner = shutil.copyfile(HERE / "pyverbs_suite.py", stage / "pyverbs_suite.py")
    found = {}
    for link in ("infiniband", "ethernet"):
        with new_fabric() as fabric:
            fabric.link = link
            suite = fabric.start("/usr/bin/python3", runner)
            suite.wait(TIME_LIMIT_S)
            assert re.search(r"^\d+ pass, \d+ skip", suite.output, re.MULTILINE), "the suite did not run to its end"
            fabric.assert_carried(requests=1000)
            rows = re.findall(r"^(tests\.\S+)\t(\w+)\t(.*)$", suite.output, re.MULTILINE)
            found[link] = {test: (outcome, reason) for test, outcome, reason in rows}
    return found


def passes(results):
    return {test for rows in results.values() for test, (outcome, _) in rows.items() if outcome == "pass"}


@pytest.mark.parametrize("link_type", ["infiniband", "ethernet"])
def test_nothing_fails(results, link_type):
    failed = [f"{test}: {why}" for test, (outcome, why) in results[link_type].items() if outcome in ("fail", "error")]
    assert not failed, "\n".join(failed)


def test_passes_all_that_soft_roce_does(results):
    wanted = {line for line in (HERE / "softroce_passes.txt").read_text().splitlines() if not line.startswith("#")}
    missing = [f"{test}: {results['ethernet'].get(test)}" for test in sorted(wanted - passes(results))]
    assert not missing, "\n".join(missing)


def test_passes_enough(results):
    assert len(passes(results)) >= LEAST_PASSES
