"""`anyverbs doctor` under seccomp filters that take routes away."""

import ctypes
import errno
import json
import platform
import resource
import struct

import pytest

SYSTEM_CALLS = {
    "x86_64": {"process_vm_readv": 310, "process_vm_writev": 311, "memfd_create": 319},
    "aarch64": {"process_vm_readv": 270, "process_vm_writev": 271, "memfd_create": 279},
}[platform.machine()]
KILL, REFUSE, ALLOW = 0x8000_0000, 0x0005_0000 | errno.EPERM, 0x7FFF_0000
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2


def filtering(call, action):
    def install():
        steps = [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, 1, SYSTEM_CALLS[call]), (RETURN, 0, 0, action)]
        steps.append((RETURN, 0, 0, ALLOW))
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        prctl = ctypes.CDLL(None).prctl
        assert prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
        assert prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0

    return install


def verdicts(result):
    return [line.split()[0] for line in result.stdout.splitlines() if line.startswith(("yes ", "NO "))]


def test_every_kind_works(anyverbs):
    assert "The software NIC works here" in anyverbs.output("doctor", "--nic", "efa,mlx5")


def test_simulated_host_works(anyverbs):
    assert "The software NIC works here" in anyverbs.output("doctor", "--host", "3")


def test_json_has_each_check_and_the_verdict(anyverbs):
    report = json.loads(anyverbs.output("doctor", "--json", preexec_fn=filtering("process_vm_readv", REFUSE)))
    checks = {check["name"]: check for check in report["checks"]}
    assert (report["works"], report["seccomp_filter"]) == (True, True)
    assert [name for name, check in checks.items() if check["works"]] == ["ring", "mapped", "nic_thread"]
    assert "Operation not permitted" in checks["cross_memory"]["cause"]
    assert (checks["cross_memory"]["remedy"] is None, checks["ring"]["remedy"]) == (False, None)

    result = anyverbs("doctor", "--json", preexec_fn=filtering("memfd_create", REFUSE))
    assert (result.returncode, json.loads(result.stdout)["works"]) == (1, False)


def test_routes_that_need_no_permission(anyverbs):
    ring, mapping, _direct, relayed = verdicts(anyverbs("doctor"))
    assert ring == mapping == relayed == "yes"


@pytest.mark.parametrize("call", ["process_vm_readv", "process_vm_writev"])
def test_refused_direct_copy_is_only_slower(anyverbs, call):
    result = anyverbs("doctor", preexec_fn=filtering(call, REFUSE))
    assert (result.returncode, verdicts(result)) == (0, ["yes", "yes", "NO", "yes"])
    assert "Seccomp filter: active" in result.stdout
    assert "Operation not permitted" in result.stdout
    assert "slower route" in result.stdout


def test_killing_filter_is_survived_and_its_remedy_works(anyverbs):
    deadly = filtering("process_vm_writev", KILL)
    result = anyverbs("doctor", preexec_fn=deadly)
    assert (result.returncode, verdicts(result)) == (1, ["yes", "yes", "NO", "yes"])
    assert "Remedy: Pass --direct-copy off" in result.stdout
    assert anyverbs("doctor", "--direct-copy", "off", preexec_fn=deadly).returncode == 0


def test_nothing_works_without_memfd(anyverbs):
    result = anyverbs("doctor", preexec_fn=filtering("memfd_create", REFUSE))
    assert result.returncode == 1
    assert "Cause: memfd_create: Operation not permitted" in result.stdout
    assert "cannot work here" in result.stdout


def test_a_limit_that_only_the_real_nic_meets_is_found(anyverbs):
    result = anyverbs("doctor", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))
    assert result.returncode == 1
    assert "cannot work here" in result.stdout
    assert "ulimit -f" in result.stderr
