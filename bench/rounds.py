"""Repeating a row, interleaved with its baseline."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bench.rows import Measure, Row

# A round is taken again if the latency between the cores changed by more than this factor while it ran.
_PLACEMENT_TOLERANCE = 1.4
_ATTEMPTS = 4


@dataclass(frozen=True)
class Round:
    figure: float
    baseline: float | None
    core_to_core_ns: float | None = None


def _take(row: Row, *, baseline_first: bool) -> tuple[float, float | None]:
    if row.baseline is None:
        return row.measure(), None
    if baseline_first:
        baseline = row.baseline.measure()
        return row.measure(), baseline
    return row.measure(), row.baseline.measure()


def _with_steady_cores(take: Callable[[], tuple[float, float | None]], core_to_core: Measure) -> Round:
    """Keeps or drops a round by the placement alone, never by its result. The last attempt always counts."""
    after = core_to_core()
    for _ in range(_ATTEMPTS):
        before = after
        figure, baseline = take()
        after = core_to_core()
        if max(before, after) <= _PLACEMENT_TOLERANCE * min(before, after):
            break
    return Round(figure, baseline, after)


def take_rounds(row: Row, count: int, core_to_core: Measure) -> Iterator[Round]:
    for index in range(count):
        take = functools.partial(_take, row, baseline_first=index % 2 == 0)
        yield _with_steady_cores(take, core_to_core) if row.is_two_core else Round(*take())
