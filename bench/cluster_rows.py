"""Simulated hosts: their speed beside TCP on loopback, how well rules are met, and a large job."""

import os
import time
from pathlib import Path

from bench.instruments import Instruments
from bench.processes import RunError, run
from bench.rows import FEW_ROUNDS, GB_PER_S, MIB, NS, SECONDS, Baseline, Measure, Row, Unit, at_least, at_most
from bench.wire import SimulatedWire

_PINGS = 50_000
_HOSTS = 64
_ERROR = Unit("% off", 0.01)


def _rule_row(name: str, title: str, measure: Measure, wanted: float) -> Row:
    return Row(f"hosts-{name}", title, _ERROR, lambda: abs(measure() / wanted - 1), None, at_most(10), rounds=3)


def _latency_rule_row(use: Instruments, text: str, nanoseconds: float) -> Row:
    wire = SimulatedWire(use, rule=f"latency={text}")
    pings = round(5e8 / nanoseconds)
    title = f"`ib_send_lat` under `latency={text}`"
    return _rule_row(f"latency-{text}", title, lambda: wire.send_latency(8, pings), nanoseconds)


def _bandwidth_rule_row(use: Instruments, text: str, bytes_per_second: float) -> Row:
    wire = SimulatedWire(use, rule=f"bandwidth={text} host=1")
    title = f"`ib_write_bw` under `bandwidth={text}`"
    return _rule_row(f"bandwidth-{text[:-2].lower()}", title, lambda: wire.write_bandwidth(MIB), bytes_per_second)


def _mpi_seconds(use: Instruments) -> float:
    job, command = use.build / "bench/mpi-job", use.build / "bin/anyverbs"
    run(["mpicc", "-O2", "-o", job, Path(__file__).parents[1] / "tests/interop/mpi_job.c"])
    launcher = [command, "run", "--fabric", f"bench-{os.getpid()}", "--host", 0, "--nic", "mlx5,mlx5"]
    hosts = ",".join(f"host{host}" for host in range(_HOSTS))
    mpirun = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "--host", hosts]
    settings = {"plm_rsh_agent": f"{command} ssh", "pml": "ucx", "osc": "ucx", "mpi_yield_when_idle": "1"}
    mpirun += [word for name, value in settings.items() for word in ("--mca", name, value)]
    start = time.perf_counter()
    # With its usual receive queues, UCX takes 400 MB in each rank.
    confined = ["taskset", "-c", ",".join(map(str, use.cpus)), "env", "UCX_IB_RX_QUEUE_LEN=256"]
    text = run([*confined, *launcher, "--require-traffic=1G", "--", *mpirun, job], time_limit_s=600)
    if f"one-sided: correct on {_HOSTS} ranks" not in text:
        raise RunError(f"no usable result in:\n{text}")
    return time.perf_counter() - start


def cluster_rows(use: Instruments) -> list[Row]:
    wire = SimulatedWire(use)
    return [
        Row(
            "hosts-send",
            "`ib_send_lat`, 8 B, between simulated hosts",
            NS,
            lambda: wire.send_latency(8, _PINGS),
            Baseline("libfabric `tcp` on loopback", lambda: wire.libfabric_latency(8, _PINGS)),
            at_most(0.5),
            is_two_core=True,
        ),
        Row(
            "hosts-write",
            "`ib_write_bw`, 1 MiB, between simulated hosts",
            GB_PER_S,
            lambda: wire.write_bandwidth(MIB),
            Baseline("iperf3 on loopback", wire.tcp_bandwidth),
            at_least(1),
            rounds=FEW_ROUNDS,
        ),
        _latency_rule_row(use, "100us", 1e5),
        _latency_rule_row(use, "10ms", 1e7),
        _bandwidth_rule_row(use, "100MB/s", 1e8),
        _bandwidth_rule_row(use, "2GB/s", 2e9),
        Row(
            "hosts-mpi", f"Checked MPI job, {_HOSTS} hosts with two rails", SECONDS, lambda: _mpi_seconds(use), rounds=1
        ),
    ]
