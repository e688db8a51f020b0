"""The reliable endpoint between two hosts that lose packets."""

import os
import shutil
from pathlib import Path

import pytest


@pytest.mark.parametrize(("nic", "options"), [("efa", ["--reorder", "--seed", "7"]), ("mlx5", [])], ids=["srd", "dc"])
def test_each_message_arrives_once(cluster, pair, nic, options):
    build = Path(os.environ.get("ANYVERBS_BUILD", "build/release"))
    for file in build / "tests/endpoint/endpoint-tests", *build.glob("lib/libanyverbs.so.*"):
        Path(shutil.copy(file, cluster.suites)).chmod(0o755)
    pair[0].fabric.environment["LD_LIBRARY_PATH"] = str(cluster.suites)  # An ordinary user may not see the build.
    pair[0].fabric.nic = nic
    pair[0].options += options
    for node in pair:
        node.lose(2)
        node.send_packets_singly()
    cluster.run_suite(pair, "endpoint", "Reliable.EachMessageArrivesOnce", patience_seconds=60)
    assert all(node.dropped() > 0 for node in pair)
    assert pair[0].wire("resent") > 0
