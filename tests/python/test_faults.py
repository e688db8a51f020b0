import errno
import subprocess
import sys

import pytest

import anyverbs as av


def test_a_rule_fails_a_call_until_it_is_lifted(anyverbs_fault):
    domain = av.ProtectionDomain(av.Device())
    fault = anyverbs_fault("fail=ENOMEM call=ibv_reg_mr")
    with pytest.raises(av.ResourceError, match="the fault rule") as refusal:
        av.MemoryRegion(domain, bytearray(8))
    assert refusal.value.errno == errno.ENOMEM
    fault.lift()
    av.MemoryRegion(domain, bytearray(8))
    assert fault.fired == 1


def test_a_rule_breaks_a_connection_in_mid_test(connections):
    near, far = connections
    near.send(b"before")
    assert far.receive(timeout=20) == b"before"
    with av.Fault("status=RETRY_EXC_ERR op=send"), pytest.raises(av.Error):
        near.send(b"after")
        near.flush(timeout=20)


def test_a_bad_rule_is_refused_at_its_place():
    with pytest.raises(av.InvalidArgumentError, match="Did you mean 'drop'"):
        av.Fault("drpo")


def test_the_fixture_fails_a_test_whose_rule_never_fired(tmp_path):
    (tmp_path / "test_idle.py").write_text(
        "import pytest\n"
        "def test_idle(anyverbs_fault): anyverbs_fault('drop nth=3')\n"
        "def test_skips(anyverbs_fault): anyverbs_fault('drop'); pytest.skip()\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "anyverbs.pytest_plugin", "-p", "no:cacheprovider", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100, cwd=tmp_path)
    assert "1 failed, 1 skipped in" in result.stdout
    assert "never fired: ['drop nth=3']" in result.stdout
