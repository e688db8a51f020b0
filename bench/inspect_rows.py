"""What the tools for inspection cost."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from bench.instruments import Instruments
from bench.processes import run
from bench.rows import GB_PER_S, MIB, MILLIONS_PER_S, NS, Baseline, Row, Unit, at_least, at_most

Test = Callable[[Instruments], float]

_TESTS: list[tuple[str, str, Unit, Test]] = [
    ("latency", "`ib_send_lat`, 8 B", NS, lambda use: use.perftest_latency("ib_send_lat", 8, 200_000)),
    ("rate", "`ib_send_bw`, 8 B", MILLIONS_PER_S, lambda use: use.perftest_rate("ib_send_bw", 8, 10_000_000)),
    ("bandwidth", "`ib_send_bw`, 1 MiB", GB_PER_S, lambda use: MIB * use.perftest_rate("ib_send_bw", MIB, 3000)),
    ("write", "`ib_write_bw`, 1 MiB", GB_PER_S, lambda use: MIB * use.perftest_rate("ib_write_bw", MIB, 3000)),
]


@functools.cache
def _without_hooks(use: Instruments) -> Instruments:
    """The same sources, with every place where inspection can step in compiled out."""
    build = use.build.parent / "without-hooks"
    options = ["-G", "Ninja", "-DCMAKE_CXX_FLAGS=-DANYVERBS_WITHOUT_HOOKS -w"]
    run(["cmake", "-S", Path(__file__).parents[1], "-B", build, *options], time_limit_s=600)
    run(["cmake", "--build", build, "--target", "anyverbs", "machine-limits"], time_limit_s=3600)
    return replace(use, build=build)


def inspect_rows(use: Instruments) -> list[Row]:
    checked = replace(use, options=("--check",))

    def rows(name: str, title: str, unit: Unit, test: Test) -> list[Row]:
        def row(kind: str, ours: Instruments, rival: str, theirs: Callable[[], Instruments], cost: float) -> Row:
            return Row(
                f"inspect-{kind}-{name}",
                f"{title}, inspection off" if ours is use else f"{title}, under `--check`",
                unit,
                lambda: test(ours),
                Baseline(rival, lambda: test(theirs())),
                at_most(cost) if unit is NS else at_least(round(1 / cost, 3)),
                is_two_core=True,
            )

        return [
            row("off", use, "a build without its hooks", lambda: _without_hooks(use), 1.02),
            row("check", checked, "without it", lambda: use, 3),
        ]

    return [row for test in _TESTS for row in rows(*test)]
