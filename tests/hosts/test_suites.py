"""The suites of one host again, with the two sides of each test on two simulated hosts."""

import re
import subprocess

import pytest

VERBS = (
    "Reliable/Transfer.*/PostSendOrdinary:Empty.*:Reliable.AtomicWrite:Errors.*:NotReady.*:UnreliableConnection.*:"
    "Datagrams.*:Multicast.*:SharedReceives.Serve*:Xrc.OneConnection*:Xrc.QueueMayLive*"
)
CONNECTIONS = "Connection.*:Datagrams.*:Endpoint.*:Multicast.*:Peer.ThatIsKilledDis*:Peer.ThatIsKilledBeside*"


@pytest.mark.parametrize(
    ("suite", "tests", "options"),
    [
        ("verbs", VERBS, "--link infiniband"),
        ("verbs", "Datagrams.*:Multicast.*", "--link ethernet"),
        ("cm", CONNECTIONS, "--link infiniband"),
        ("cm", "Connection.*:Datagrams.*", "--link ethernet"),
        ("mlx5", "Dc.*", "--nic mlx5"),
        ("efa", "Srd.*:Datagrams.CarryUpTo*", "--nic efa"),
        ("gpu", "GpuMemory.*/ByPointer:BlockedGpu.*", "--link infiniband"),
        ("network", "Differential.*:Pauses.*", "--link infiniband"),
    ],
    ids=["verbs", "verbs-roce", "cm", "cm-roce", "mlx5", "efa", "gpu", "differential"],
)
def test_between_hosts(anyverbs, build, suite, tests, options):
    program = build / f"tests/{suite}/{suite}-tests"
    listing = subprocess.check_output([program, "--gtest_list_tests", f"--gtest_filter={tests}"], text=True)
    prefix, filters = "", []
    for indent, word in re.findall(r"(?m)^( *)(\S+)", listing):
        if indent:
            filters.append(f"--gtest_filter={prefix}{word}")
        else:
            prefix = word
    # A process for each test, since one that has looked at its devices stays on its host.
    each = ["xargs", "--max-args=1", program, "--gtest_brief=1"]
    hosts = {"TEST_HOSTS": "host0 127.100.0.1 host1 127.100.0.2"}
    if suite == "gpu":
        if not (program.parent / "stand-ins").exists():
            pytest.skip("the stand-in for the CUDA driver needs a CUDA toolkit")
        hosts |= {"LD_LIBRARY_PATH": str(program.parent / "stand-ins"), "TEST_STAND_IN": "1"}
    result = anyverbs("run", "--host", "0", "--quiet", *options.split(), *each, env=hosts, input="\n".join(filters))
    assert result.returncode == 0, result.stdout + result.stderr
    assert "[  PASSED  ] 1 test." in result.stdout
