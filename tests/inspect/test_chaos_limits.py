"""Cases of other suites that --chaos must not break."""

import pytest


@pytest.mark.parametrize(
    ("suite", "cases"),
    [("verbs", "Errors/RemoteFault.*Write*Start"), ("cm", "Disconnection.ComesAfterTheCompletionsOfWhatWasSent")],
    ids=["a-write-out-of-bounds-places-nothing", "a-disconnection-overtakes-no-completion"],
)
def test_under_chaos(anyverbs, build, suite, cases):
    program = build / f"tests/{suite}/{suite}-tests"
    for seed in ("1", "2", "3"):
        result = anyverbs("run", "--chaos", "--seed", seed, "--quiet", "--", program, f"--gtest_filter={cases}")
        assert result.returncode == 0, result.stdout
        assert "[       OK ]" in result.stdout
