"""The C++ API beside hand-written verbs."""

from collections.abc import Callable

from bench.instruments import Instruments
from bench.rows import MILLIONS_PER_S, Baseline, Measure, Row, at_least


def _from_one_run(take: Callable[[], dict[str, float]]) -> Callable[[str], Measure]:
    """The program times both sides of a round itself, since two runs differ by more than the target allows."""
    unread: dict[str, float] = {}

    def measure(name: str) -> float:
        if name not in unread:
            unread.update(take())
        return unread.pop(name)

    return lambda name: lambda: measure(name)


def _row(use: Instruments, mode: str, title: str) -> Row:
    figure = _from_one_run(lambda: use.api_overhead(mode))
    baseline = Baseline("the same in C", figure("c_per_second"))
    return Row(f"cpp-{mode}", title, MILLIONS_PER_S, figure("cpp_per_second"), baseline, at_least(0.97))


def cpp_rows(use: Instruments) -> list[Row]:
    return [
        _row(use, "single", "C++ API, 8 B write and poll"),
        _row(use, "batch", "C++ API, 8 B writes in batches of 32"),
    ]
