"""`anyverbs bench`. These check what it moves and prints, and never how fast."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

OPERATIONS = ("send", "write", "read")
BRIEFLY = ("--time", "1ms")


@pytest.fixture
def bench(anyverbs, libraries):
    anyverbs.path = libraries / "anyverbs-bench"
    anyverbs.environment["ANYVERBS_BACKEND"] = "software"
    return anyverbs


def report_of(bench, *words, **arguments):
    result = bench(*BRIEFLY, "--json", *words, **arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def measured(report):
    rows = [row for row in report["results"] if "skipped" not in row]
    for row in rows:
        assert 0 < row["latency_ns"] <= row["latency_p99_ns"]
        assert 0 < row["bytes_per_second"] == pytest.approx(row["size"] * row["messages_per_second"], rel=1e-3, abs=1)
    return [(row["operation"], row["size"]) for row in rows]


@contextlib.contextmanager
def started(bench, *words):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([bench.path, *words], env=bench.environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def target_of(process):
    process.stderr.readline()  # Its first progress comes when both sides have a device.
    return int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())


def test_the_table_and_the_progress(bench):
    result = bench(*BRIEFLY)
    steps = [(operation, size) for operation in OPERATIONS for size in ("8 B", "512 B", "4 KiB", "64 KiB", "1 MiB")]
    assert result.returncode == 0
    assert result.stderr.splitlines() == [f"[{n}/15] {what}, {size}" for n, (what, size) in enumerate(steps, 1)]
    assert re.match(r"any_0 \(software, rc\) on CPUs \d+ and \d+: ordinary memory, reused buffers\n", result.stdout)
    assert re.findall(r"(?m)^(\w+) +(\d+ \w+)(?: +[\d.]+){4}$", result.stdout) == steps


@pytest.mark.parametrize("device", ["any_0", "mlx5_0", "efa_0"])
@pytest.mark.parametrize("flags", [(), ("consume",), ("shareable",), ("shareable", "consume")], ids="-".join)
def test_each_workload_on_each_device(bench, device, flags):
    report = report_of(bench, "--device", device, "--size", "1,5001", *(f"--{flag}" for flag in flags))
    assert measured(report) == [(operation, size) for operation in OPERATIONS for size in (1, 5001)]
    assert (report["device"], report["transport"]) == (device, "srd" if device == "efa_0" else "rc")
    assert {flag for flag in ("shareable", "cold", "consume") if report[flag]} == set(flags)


@pytest.mark.parametrize("words", [("write",), ("send", "--consume")], ids=" ".join)
def test_cold_buffers(bench, words):
    with started(bench, *words, *BRIEFLY, "--cold", "--size", "100001", "--json") as process:
        report = json.load(process.stdout)
        _, status, usage = os.wait4(process.pid, 0)
    assert (status, measured(report)) == (0, [(words[0], 100001)])
    assert usage.ru_maxrss > 250 << 10  # In KiB, for what it sends and what it gets.


def test_the_launcher_has_nothing_to_complain_of(bench, build):
    program, bench.path = bench.path, build / "bin/anyverbs"
    result = bench("run", "--link", "ethernet", "--explain", "--", program, "send", "--size", "8", *BRIEFLY)
    assert (result.returncode, result.stderr) == (0, "[1/1] send, 8 B\n")


def test_one_cpu_is_enough(bench):
    cpu = min(os.sched_getaffinity(0))
    report = report_of(bench, "--size", "8", preexec_fn=lambda: os.sched_setaffinity(0, {cpu}))
    assert (report["cpus"], len(measured(report))) == ([cpu, cpu], 3)


def test_spellings(bench):
    report = report_of(bench, "READ", "--SIZE=2b,4K,4kib,0.5 KB", "--size", "1k-3K")
    assert [size for _, size in measured(report)] == [2, 4096, 4096, 512, 1024, 2048, 3072]


def test_what_the_device_cannot_do_is_skipped(bench):
    reason = "efa_0 can send at most 8928 bytes"
    report = report_of(bench, "send", "write", "--device", "efa_0", "--size", "16K")
    assert report["results"][0] == {"operation": "send", "size": 16384, "skipped": reason}
    assert measured(report) == [("write", 16384)]
    nothing = bench("send", "--device", "efa_0", "--size", "16K")
    assert (nothing.returncode, nothing.stdout) == (1, "")
    assert reason in nothing.stderr


def test_listen_and_connect(bench):
    with started(bench, "--listen", "127.0.0.1:0") as listener:
        address = listener.stderr.readline().split()[-1]
        assert len(measured(report_of(bench, "--connect", address, "--size", "8,64K", "--consume"))) == 6
        assert (listener.communicate(timeout=60), listener.returncode) == (("", ""), 0)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("wirte", 2, "'wirte' is not an operation. Use send, write or read. Did you mean 'write'?"),
        ("--sise=8", 2, "unknown option '--sise'. Did you mean '--size'?"),
        ("--size", 2, "--size"),
        *((f"--size={size}", 2, f"'{size}'. Give from 1 byte to 256 MiB") for size in (0, -8, "1G", "4x")),
        ("--size 1M-8", 2, "Put the smaller end of a range first"),
        *((f"--time={text}", 2, f"'{text}'. Give from 1ms to 10s") for text in (0, 1, "11s", "nan", "1h")),
        *((f"--cpus={text}", 2, f"'{text}'. Give two CPUs") for text in (0, "0,99999", "a,b")),
        ("--connect somewhere", 2, "'somewhere'. End it with a port from 1 to 65535"),
        ("--listen 65536", 2, "'65536'. End it with a port from 0 to 65535"),
        ("--nic efa", 2, "--nic is an option of run"),
        ("--size 8-", 2, "--size cannot be '8-'. Give from 1 byte"),
        ("--listen 1 --connect 1", 2, "not both"),
        ("--listen 1 --cold", 2, "--cold belongs to the side that has --connect"),
        ("--connect 1 --device any_0", 2, "--device is for one host"),
        ("--device nic_9", 2, "anyverbs bench: there is no device 'nic_9'. The software NIC has: any_0"),
        ("--connect 127.0.0.1:7471", 1, "ECONNREFUSED"),
    ],
)
def test_a_mistake_is_explained_once(bench, words, status, message):
    result = bench(*words.split())
    assert (result.returncode, result.stdout, result.stderr.count("anyverbs bench: ")) == (status, "", 1)
    assert message in result.stderr


def test_a_bad_variable_is_explained_once(bench):
    result = bench(env={"ANYVERBS_NIC": "mlx4"})
    assert (result.returncode, result.stdout, result.stderr.count("ANYVERBS_NIC cannot be 'mlx4'")) == (2, "", 1)


@pytest.mark.parametrize(
    ("flags", "message"), [((), "byte 100 of a read of 40960 bytes is 0x00"), (("--consume",), "another checksum")]
)
def test_wrong_data_is_noticed(bench, flags, message):
    size = 40960
    with started(bench, "read", "--shareable", "--size", ",".join([str(size)] * 1000), *flags) as process:
        descriptors = Path(f"/proc/{target_of(process)}/fd")
        deadline = time.monotonic() + 60
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):  # The buffers come and go.
                for path in descriptors.iterdir():
                    if path.stat().st_size == size and "memfd:" in os.readlink(path):
                        with path.open("r+b", buffering=0) as buffer:
                            os.pwrite(buffer.fileno(), b"\0", 100)
            time.sleep(0.005)
        output, errors = process.communicate(timeout=1)
    assert (process.returncode, output) == (1, "")
    assert re.search(f"wrong data: .*{message}", errors)


def test_the_death_of_the_target_ends_the_run(bench):
    with started(bench, "send", "--time", "10s") as process:
        os.kill(target_of(process), signal.SIGKILL)
        errors = process.communicate(timeout=60)[1]
    assert (process.returncode, errors) == (1, "anyverbs bench: the other process has ended\n")


def test_the_target_does_not_outlive_the_initiator(bench):
    with started(bench, "send", "--time", "10s") as process:
        target_of(process)
        process.kill()
        assert process.communicate(timeout=60) == ("", "")  # The pipes stay open while either lives.
