"""rdma-core's own tests. They skip what a device lacks, so the passes are counted too."""

import contextlib
import re
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TIME_LIMIT_S = 400

# For each run of the suite: the NIC, its link, and the fewest passes.
RUNS = {
    "infiniband": ("generic", "infiniband", 135),
    "ethernet": ("generic", "ethernet", 150),
    "mlx5": ("mlx5", "infiniband", 165),
    "mlx5-ethernet": ("mlx5", "ethernet", 185),
    "efa": ("efa", "infiniband", 55),
}
LEAST_PASSES = 202
# The suite skips raw packets unless it seems to be root.
AS_ROOT = ["unshare", "--user", "--map-root-user"]

WHOLE_FILES = [
    *(("mlx5", f"test_mlx5_{name}") for name in ("dc", "devx", "mkey", "raw_wqe", "rdmacm", "uar")),
    *((run, file) for run in ("ethernet", "mlx5-ethernet") for file in ("test_flow", "test_rss_traffic")),
    ("efa", "test_efa_srd"),
    ("efa", "test_efadv"),
]


@pytest.fixture(scope="module")
def results(stage, new_fabric):
    """For each run, the outcome and the reason of each test. The runs go side by side, since they often sleep."""
    runner = shutil.copyfile(HERE / "pyverbs_suite.py", stage / "pyverbs_suite.py")
    found = {}
    with contextlib.ExitStack() as fabrics:
        started = {}
        for run, (nic, link, _) in RUNS.items():
            fabric = fabrics.enter_context(new_fabric())
            fabric.nic, fabric.link = nic, link
            as_root = AS_ROOT if link == "ethernet" else []
            started[run] = fabric, fabric.start(*as_root, "/usr/bin/python3", runner, client="python3")
        for run, (fabric, suite) in started.items():
            suite.wait(TIME_LIMIT_S)
            assert re.search(r"^\d+ pass, \d+ skip", suite.output, re.MULTILINE), f"the {run} run did not reach its end"
            fabric.assert_carried(requests=1000)
            fabric.assert_no_false_alarm()
            rows = re.findall(r"^(tests\.\S+)\t(\w+)\t(.*)$", suite.output, re.MULTILINE)
            found[run] = {test: (outcome, reason) for test, outcome, reason in rows}
    return found


def passes(*runs):
    return {test for rows in runs for test, (outcome, _) in rows.items() if outcome == "pass"}


@pytest.mark.parametrize("run", RUNS)
def test_nothing_fails(results, run):
    failed = [f"{test}: {why}" for test, (outcome, why) in results[run].items() if outcome in ("fail", "error")]
    assert not failed, "\n".join(failed)
    assert len(passes(results[run])) >= RUNS[run][2]


def test_passes_all_that_soft_roce_does(results):
    wanted = {line for line in (HERE / "softroce_passes.txt").read_text().splitlines() if not line.startswith("#")}
    passed = passes(results["infiniband"], results["ethernet"])
    missing = [f"{test}: {results['ethernet'].get(test)}" for test in sorted(wanted - passed)]
    assert not missing, "\n".join(missing)


@pytest.mark.parametrize(("run", "file"), WHOLE_FILES)
def test_passes_the_whole_file_but_for_signature_offloads(results, run, file):
    rows = {test: row for test, row in results[run].items() if f".{file}." in test and ".test_mkey_sig_" not in test}
    assert rows
    assert not {test: row for test, row in rows.items() if row[0] != "pass"}


def test_passes_enough_over_all_profiles(results):
    assert len(passes(*results.values())) >= LEAST_PASSES
