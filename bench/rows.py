"""What is measured, beside what, and against which target."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from bench.instruments import Instruments

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
FEW_ROUNDS = 5

Measure = Callable[[], float]


@dataclass(frozen=True)
class Unit:
    name: str
    size: float  # In what the instruments return.


@dataclass(frozen=True)
class Target:
    """A bound on the ratio, or where a row has no baseline on its figure, in the row's unit."""

    bound: float
    is_upper: bool

    def met_by(self, value: float) -> bool:
        return value <= self.bound if self.is_upper else value >= self.bound


@dataclass(frozen=True)
class Baseline:
    title: str
    measure: Measure


@dataclass(frozen=True)
class Point:
    """The place of a row in a plot by message size."""

    plot: str
    size: int


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    unit: Unit
    measure: Measure
    baseline: Baseline | None = None
    target: Target | None = None
    # Speed between two cores depends on where they lie, so those rows take many rounds and watch the placement.
    is_two_core: bool = False
    point: Point | None = None
    rounds: int | None = None  # In place of the usual number.


NS = Unit("ns", 1)
MS = Unit("ms", 1e-3)
SECONDS = Unit("s", 1)
MILLIONS_PER_S = Unit("M/s", 1e6)
GB_PER_S = Unit("GB/s", 1e9)
PERCENT = Unit("% of a core", 0.01)
KIBIBYTES = Unit("KiB", 1024)
QUEUE_PAIRS = Unit("QPs", 1)


def size_name(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB" if size >= KIB else f"{size} B"


def size_tag(size: int) -> str:
    return size_name(size).replace(" ", "").lower()


def at_most(bound: float) -> Target:
    return Target(bound, is_upper=True)


def at_least(bound: float) -> Target:
    return Target(bound, is_upper=False)


def _python_rows(use: Instruments) -> list[Row]:
    def small(library: str, mode: str, memory: str = "shareable") -> Measure:
        writes = 2_000_000 if mode == "batch" else 200_000 if memory == "shareable" else 50_000
        return lambda: use.python_writes(library, mode, 8, writes, memory)

    def row(name: str, title: str, ours: Measure, rival: str, theirs: Measure, target: Target | None = None) -> Row:
        return Row(f"python-{name}", title, MILLIONS_PER_S, ours, Baseline(rival, theirs), target, is_two_core=True)

    singly, batched, large_writes = "Python, 8 B writes, one at a time", "Python, 8 B writes, 64 to a call", 6400
    single, batch = small("anyverbs", "single"), small("anyverbs", "batch")
    return [
        row("single", singly, single, "pyverbs", small("pyverbs", "single"), at_least(3)),
        row("single-rdma4py", singly, single, "rdma4py", small("rdma4py", "single"), at_least(1)),
        row(
            "single-ordinary",
            "The same, to ordinary memory",
            small("anyverbs", "single", "ordinary"),
            "pyverbs",
            small("pyverbs", "single", "ordinary"),
        ),
        row("batch", batched, batch, "pyverbs, one at a time", small("pyverbs", "single"), at_least(10)),
        row("batch-chain", batched, batch, "pyverbs, a ready chain of 64", small("pyverbs", "batch")),
        row("batch-rdma4py", batched, batch, "rdma4py, a list of 64", small("rdma4py", "batch"), at_least(1)),
        Row(
            "python-bandwidth",
            "Python, 1 MiB writes, one at a time",
            GB_PER_S,
            lambda: MIB * use.python_writes("anyverbs", "single", MIB, large_writes),
            Baseline(
                "`ib_write_bw --mmap`",
                lambda: MIB * use.perftest_rate("ib_write_bw", MIB, large_writes, shareable=True),
            ),
            at_least(0.95),
            is_two_core=True,
        ),
    ]


def _cost_rows(use: Instruments) -> list[Row]:
    def figure(name: str, *arguments: object) -> Measure:
        return lambda: use.scale(*arguments)[name]

    pairs, mesh = ("mesh", 2, 10_000, 0), ("mesh", 64, 1, 0)
    return [
        Row(
            "idle",
            "Idle process, 16 connected QPs",
            PERCENT,
            figure("idle_share", "mesh", 2, 16, 2000),
            target=at_most(0.5),
        ),
        Row("launcher", "Time added by the launcher", MS, lambda: use.launcher_seconds(100), target=at_most(5)),
        Row("pairs-time", "10,000 QPs, two processes: connect and exchange", SECONDS, figure("seconds", *pairs)),
        Row(
            "pairs-memory",
            "10,000 QPs, two processes: memory per idle QP",
            KIBIBYTES,
            figure("bytes_per_queue_pair", *pairs),
            target=at_most(16),
        ),
        Row("mesh-time", "64 processes all-to-all: connect and exchange", SECONDS, figure("seconds", *mesh)),
        Row(
            "mesh-memory",
            "64 processes all-to-all: memory per idle QP",
            KIBIBYTES,
            figure("bytes_per_queue_pair", *mesh),
            target=at_most(16),
        ),
        Row(
            "mesh-memory-mapped",
            "The same, counting a shared page in every process",
            KIBIBYTES,
            figure("mapped_bytes_per_queue_pair", *mesh),
        ),
        Row(
            "poll",
            "Empty poll, 10,000 idle QPs",
            NS,
            figure("empty_poll_ns", *pairs),
            Baseline("one idle QP", figure("empty_poll_ns", "mesh", 2, 1, 0)),
            at_most(1.2),
        ),
        Row("register-time", "Registering 1 GiB: time", MS, figure("seconds", "register", GIB)),
        Row(
            "register-memory",
            "Registering 1 GiB: memory added",
            KIBIBYTES,
            figure("added_bytes", "register", GIB),
            target=at_most(1024),
        ),
        Row(
            "limits",
            "Clean refusal past each device limit; QPs granted",
            QUEUE_PAIRS,
            figure("max_qp", "limits"),
            target=at_least(10_000),
        ),
    ]


def _profile_rows(use: Instruments) -> list[Row]:
    mlx5, efa = replace(use, nic="mlx5"), replace(use, nic="efa")

    def latency(on: Instruments, options: str) -> Measure:
        return lambda: on.perftest_latency(f"ib_send_lat {options}", 8, 100_000)

    def direct(name: str, what: str, *arguments: object) -> Measure:
        return lambda: mlx5.mlx5_direct(what, *arguments)[name]

    reliable = Baseline("RC on `generic`", latency(use, "-c RC"))
    row = functools.partial(Row, is_two_core=True)
    return [
        row("dc-latency", "`ib_send_lat -c DC`, 8 B", NS, latency(mlx5, "-c DC"), reliable, at_most(1.25)),
        row("srd-latency", "`ib_send_lat -c SRD`, 8 B", NS, latency(efa, "-c SRD -x 0"), reliable, at_most(1.25)),
        row(
            "dc-targets",
            "One DCI sending 8 B to 1,000 targets in turn",
            MILLIONS_PER_S,
            direct("messages_per_second", "targets", 1000),
            Baseline("one target", direct("messages_per_second", "targets", 1)),
            at_least(0.5),
        ),
        row("doorbell", "Raw doorbell to CQE, 8 B write", NS, direct("ns", "doorbell", 20_000, 0), None, at_most(2000)),
        Row("doorbell-rested", "The same after 20 ms of rest", NS, direct("ns", "doorbell", 51, 20_000)),
        Row("exported-idle", "Idle process, 16 exported QPs", PERCENT, direct("share", "idle", 16), None, at_most(1)),
        Row(
            "doorbell-ucx",
            "UCX over `rc_mlx5`, 8 B, with no core to spare",
            NS,
            lambda: mlx5.ucx_mean_latency("rc_x", 10_000),
            Baseline("UCX over TCP", lambda: mlx5.ucx_mean_latency("tcp", 50_000)),
            at_most(5),
        ),
    ]


def all_rows(use: Instruments) -> list[Row]:
    return _profile_rows(use) + _python_rows(use) + _cost_rows(use)
