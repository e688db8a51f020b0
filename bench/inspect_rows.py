"""What the tools for inspection cost."""

from collections.abc import Callable
from dataclasses import replace

from bench.instruments import Instruments
from bench.rows import GB_PER_S, MIB, MILLIONS_PER_S, NS, Baseline, Row, Unit, at_least, at_most

Test = Callable[[Instruments], float]

_TESTS: list[tuple[str, str, Unit, Test]] = [
    ("latency", "`ib_send_lat`, 8 B", NS, lambda use: use.perftest_latency("ib_send_lat", 8, 200_000)),
    ("rate", "`ib_send_bw`, 8 B", MILLIONS_PER_S, lambda use: use.perftest_rate("ib_send_bw", 8, 10_000_000)),
    ("bandwidth", "`ib_send_bw`, 1 MiB", GB_PER_S, lambda use: MIB * use.perftest_rate("ib_send_bw", MIB, 3000)),
    ("write", "`ib_write_bw`, 1 MiB", GB_PER_S, lambda use: MIB * use.perftest_rate("ib_write_bw", MIB, 3000)),
]


def inspect_rows(use: Instruments) -> list[Row]:
    checked = replace(use, options=("--check",))

    def row(name: str, title: str, unit: Unit, test: Test) -> Row:
        return Row(
            f"inspect-check-{name}",
            f"{title}, under `--check`",
            unit,
            lambda: test(checked),
            Baseline("without it", lambda: test(use)),
            at_most(3) if unit is NS else at_least(0.333),
            is_two_core=True,
        )

    return [row(*test) for test in _TESTS]
