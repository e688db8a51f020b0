"""How work scales with threads, and what one operation costs in a job of ten times the usual size."""

from dataclasses import replace

from bench.instruments import Instruments
from bench.rows import KIBIBYTES, MILLIONS_PER_S, NS, Baseline, Row, Unit, at_least, at_most

_TRAFFIC = {
    "local": "8 B sends within the process",
    "send": "8 B sends to another process, each on the core of its receiver",
    "write": "8 B writes to shareable memory of another process",
}

# What is timed, what there are many of, and how many are usual.
_COSTS = {
    "mappings": ("Registering a page, without `PROCMAP_QUERY`", "mappings", 1000),
    "descriptors": ("Registering a shared file", "descriptors", 1000),
    "timers": ("Starting a retry timer", "timers", 5000),
    "waiting": ("One send on each queue pair", "QPs", 5000),
    "connect": ("`rdma_connect`", "outstanding", 1000),
    "check": ("Deregistering, and destroying a QP, under `--check`", "connections", 1000),
}


def _thread_row(use: Instruments, traffic: str) -> Row:
    def rate(threads: int) -> float:
        return use.scale("threads", traffic, *use.cpus[:threads])["messages_per_second"]

    one = Baseline("one thread", lambda: rate(1))
    title = f"Two threads, {_TRAFFIC[traffic]}"
    return Row(f"threads-{traffic}", title, MILLIONS_PER_S, lambda: rate(2), one, at_least(1.6), rounds=9)


def _cost_row(use: Instruments, kind: str) -> Row:
    what, things, usual = _COSTS[kind]
    on = replace(use, options=("--check",)) if kind == "check" else use

    def cost(count: int) -> float:
        return on.scale("growth", kind, count)["ns"]

    small = Baseline(f"{usual:,}", lambda: cost(usual))
    return Row(f"growth-{kind}", f"{what}: {10 * usual:,} {things}", NS, lambda: cost(10 * usual), small, at_most(2))


def _peer_row(use: Instruments, name: str, what: str, unit: Unit, figure: str) -> Row:
    def measure(peers: int) -> float:
        return use.scale("mesh", peers + 1, 1, 0)[figure]

    small = Baseline("12", lambda: measure(12))
    return Row(f"growth-{name}", f"{what}: 120 idle peer processes", unit, lambda: measure(120), small, at_most(2))


def growth_rows(use: Instruments) -> list[Row]:
    return [
        *(_thread_row(use, traffic) for traffic in _TRAFFIC),
        *(_cost_row(use, kind) for kind in _COSTS),
        _peer_row(use, "poll", "Empty poll", NS, "empty_poll_ns"),
        _peer_row(use, "memory", "Memory for each peer", KIBIBYTES, "bytes_per_queue_pair"),
    ]
