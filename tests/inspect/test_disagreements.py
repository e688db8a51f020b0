"""Peers on two hosts, where only packets show that their attributes differ."""

import json

import pytest

STATUS_CHECK_FAILED = 66


@pytest.mark.parametrize(
    ("scene", "cause"),
    [
        ("SmallerMtu", "its path_mtu is 1024 bytes, and the sender's is 4096."),
        ("SmallerMtuOnePacket", "its path_mtu is 1024 bytes, and the sender's is at least 2048."),
        ("EarlierPsn", "its sq_psn is 0xfffff0, and the peer's rq_psn is 0xffff00."),
        ("LaterPsn", "its sq_psn is 0xfffff0, and the peer's rq_psn is 0x100."),
    ],
)
def test_is_explained_and_found(between_hosts, program, tmp_path, scene, cause):
    plain = between_hosts(*program(scene))
    assert plain.returncode == 0, plain.stdout
    assert cause in plain.stderr

    report = tmp_path / "report"
    assert between_hosts("--check", "--report", report, *program(scene)).returncode == STATUS_CHECK_FAILED
    findings = [json.loads(line) for line in report.read_text().splitlines()]
    [error] = [finding for finding in findings if finding.get("severity") == "error"]
    assert error["kind"] == "peer-mismatch"
    assert cause in error["message"]
