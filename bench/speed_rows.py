"""Moving bytes between two processes: stock perftest beside UCX and the machine's own limits."""

import functools
from dataclasses import replace

from bench.instruments import Instruments
from bench.rows import (
    FEW_ROUNDS,
    GB_PER_S,
    KIB,
    MIB,
    MILLIONS_PER_S,
    NS,
    Baseline,
    Measure,
    Point,
    Row,
    at_least,
    at_most,
    size_name,
    size_tag,
)

_row = functools.partial(Row, is_two_core=True)


# Each run lasts a few tenths of a second at most, to keep the two halves of a round close in time.
def _messages(size: int) -> int:
    return min(1_000_000, 1500 * MIB // size)


def _pings(size: int) -> int:
    return min(100_000, 256 * MIB // size)


def _latency(use: Instruments, tool: str, size: int = 8, *, shareable: bool = False) -> Measure:
    return lambda: use.perftest_latency(tool, size, _pings(size), shareable=shareable)


def _rate(use: Instruments, tool: str) -> Measure:
    return lambda: use.perftest_rate(tool, 8, _messages(8))


def _bandwidth(use: Instruments, tool: str, size: int = MIB, *, shareable: bool = False) -> Measure:
    return lambda: size * use.perftest_rate(tool, size, _messages(size), shareable=shareable)


def _ucx_latency(use: Instruments, size: int = 8) -> Baseline:
    return Baseline("UCX `tag_lat`", lambda: use.ucx_latency(size, _pings(size)))


def _ucx_bandwidth(use: Instruments, size: int = MIB) -> Baseline:
    return Baseline("UCX `tag_bw`", lambda: size * use.ucx_rate(size, _messages(size)))


def _send_rows(use: Instruments) -> list[Row]:
    def bandwidth(name: str, size: int) -> Row:
        ours, title = _bandwidth(use, "ib_send_bw", size), f"`ib_send_bw`, {size_name(size)}"
        return _row(name, title, GB_PER_S, ours, _ucx_bandwidth(use, size), at_least(2))

    ucx_rate = Baseline("UCX `tag_bw`", lambda: use.ucx_rate(8, _messages(8)))
    return [
        _row("send-latency", "`ib_send_lat`, 8 B", NS, _latency(use, "ib_send_lat"), _ucx_latency(use), at_most(1.1)),
        _row("send-rate", "`ib_send_bw`, 8 B", MILLIONS_PER_S, _rate(use, "ib_send_bw"), ucx_rate, at_least(1.3)),
        bandwidth("send-bandwidth-64kib", 64 * KIB),
        bandwidth("send-bandwidth-1mib", MIB),
    ]


def _one_sided_rows(use: Instruments, verb: str) -> list[Row]:
    tool, one_core = f"ib_{verb}_bw", replace(use, cpus=(use.cpus[0], use.cpus[0]))

    def beside_ucx(size: int, bound: float) -> Row:
        name, title = f"{verb}-bandwidth-{size_tag(size)}", f"`{tool}`, {size_name(size)}"
        return _row(name, title, GB_PER_S, _bandwidth(use, tool, size), _ucx_bandwidth(use, size), at_least(bound))

    def on_one_core(size: int, bound: float, chain: int = 1) -> Row:
        name = f"{verb}-one-core-{size_tag(size)}{'-chained' * (chain != 1)}"
        command = tool if chain == 1 else f"{tool} -l {chain}"
        title = f"`{command}`, {size_name(size)}, both sides on one core"
        calls = Baseline("a system call for each", lambda: use.copy_rate("process-vm", size, _messages(size) // 4))
        return _row(name, title, GB_PER_S, _bandwidth(one_core, command, size), calls, at_least(bound))

    return [
        beside_ucx(4 * KIB, 0.7 if verb == "write" else 0.5),
        beside_ucx(32 * KIB, 2),
        beside_ucx(MIB, 2),
        on_one_core(4 * KIB, 2.5),
        on_one_core(4 * KIB, 2.5, chain=32),
        on_one_core(MIB, 1),
        _row(f"{verb}-rate", f"`{tool}`, 8 B", MILLIONS_PER_S, _rate(use, tool)),
    ]


def _shareable_rows(use: Instruments) -> list[Row]:
    title, latency = "`ib_write_lat --mmap`, 8 B", _latency(use, "ib_write_lat", shareable=True)
    one_line = Baseline("ping-pong, one cache line", lambda: use.ping_pong("one-line", _pings(8)))
    two_lines = Baseline("ping-pong, a line each way", lambda: use.ping_pong("two-lines", _pings(8)))
    return [
        _row("shareable-latency", title, NS, latency, one_line, at_most(1.2)),
        _row("shareable-latency-two-lines", title, NS, latency, two_lines),
        _row(
            "shareable-bandwidth",
            "`ib_write_bw --mmap`, 1 MiB",
            GB_PER_S,
            _bandwidth(use, "ib_write_bw", shareable=True),
            Baseline("`memcpy`", lambda: use.copy_rate("memcpy", MIB, _messages(MIB))),
            at_least(0.9),
        ),
    ]


def _scheduling_rows(use: Instruments) -> list[Row]:
    sleeps = 5000
    return [
        _row(
            "event-latency",
            "`ib_send_lat --events`, 8 B",
            NS,
            lambda: use.perftest_latency("ib_send_lat --events", 8, sleeps),
            Baseline("Unix socket", lambda: use.ping_pong("unix-socket", sleeps)),
            at_most(1),
        ),
        _row(
            "all-to-all",
            "All-to-all of 8 B sends, eight busy-polling processes on two cores",
            MILLIONS_PER_S,
            lambda: use.all_to_all_rate(8, 5000),
            Baseline("two processes", lambda: use.all_to_all_rate(2, 200_000)),
            at_least(0.5),
        ),
    ]


def _sweep_rows(use: Instruments) -> list[Row]:
    row = functools.partial(_row, rounds=FEW_ROUNDS)

    def bandwidth(verb: str, size: int) -> Row:
        title, point = f"`ib_{verb}_bw`, {size_name(size)}", Point(f"{verb}-bandwidth", size)
        ours, theirs = _bandwidth(use, f"ib_{verb}_bw", size), _ucx_bandwidth(use, size)
        target = at_least(1) if verb == "send" else None
        return row(f"sweep-{verb}-{size_tag(size)}", title, GB_PER_S, ours, theirs, target, point=point)

    def latency(size: int) -> Row:
        title, point = f"`ib_send_lat`, {size_name(size)}", Point("send-latency", size)
        ours, theirs = _latency(use, "ib_send_lat", size), _ucx_latency(use, size)
        return row(f"sweep-lat-{size_tag(size)}", title, NS, ours, theirs, point=point)

    sizes = [1 << power for power in (3, 6, *range(7, 21), 22, 24, 26)]
    bandwidths = [bandwidth(verb, size) for verb in ("send", "write", "read") for size in sizes]
    return bandwidths + [latency(1 << power) for power in range(3, 22, 2)]


def speed_rows(use: Instruments) -> list[Row]:
    one_sided = _one_sided_rows(use, "write") + _one_sided_rows(use, "read")
    return _send_rows(use) + one_sided + _shareable_rows(use) + _scheduling_rows(use) + _sweep_rows(use)
