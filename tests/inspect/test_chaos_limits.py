"""Cases of other suites that --chaos must not break."""

import pytest


@pytest.mark.parametrize(
    ("suite", "cases"),
    [("verbs", "Errors/RemoteFault.*Write*Start"), ("cm", "Disconnection.ComesAfterTheCompletionsOfWhatWasSent")],
    ids=["a-write-out-of-bounds-places-nothing", "a-disconnection-overtakes-no-completion"],
)
def test_under_chaos(anyverbs, build, suite, cases):
    program = build / f"tests/{suite}/{suite}-tests"
    result = anyverbs("run", "--chaos", "--quiet", "--", program, f"--gtest_filter={cases}", "--gtest_repeat=4")
    assert result.returncode == 0, result.stdout
    assert "[       OK ]" in result.stdout
