"""The Markdown that a run prints."""

import os
import platform
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

from bench.instruments import Instruments
from bench.rounds import Round
from bench.rows import Row, Unit

_COLUMNS = ["Measurement", "anyverbs", "Baseline", "Ratio (quartiles)", "Target", "Result"]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def _quantity(value: float, unit: Unit) -> str:
    return f"{_number(value / unit.size)} {unit.name}"


def _target(row: Row) -> str:
    if row.target is None:
        return ""
    unit = "x" if row.baseline else f" {row.unit.name}"
    return f"{'at most' if row.target.is_upper else 'at least'} {row.target.bound:,g}{unit}"


@dataclass(frozen=True)
class Table:
    shows_targets: bool

    def head(self) -> str:
        return self._line(_COLUMNS) + "\n" + self._line(["---"] * len(_COLUMNS)).replace(" ", "")

    def line(self, row: Row, rounds: list[Round]) -> str:
        figure = statistics.median(one.figure for one in rounds)
        judged, baseline, ratio = figure / row.unit.size, "", ""
        if row.baseline:
            pairs = [(one.figure, one.baseline) for one in rounds if one.baseline is not None]
            ratios = [ours / theirs for ours, theirs in pairs]
            judged = statistics.median(ratios)
            baseline = f"{row.baseline.title}: {_quantity(statistics.median(theirs for _, theirs in pairs), row.unit)}"
            ratio = f"{judged:.2f}x"
            if len(ratios) > 1:
                low, _, high = statistics.quantiles(ratios, method="inclusive")
                ratio += f" ({low:.2f} to {high:.2f})"
        result = "" if row.target is None else "met" if row.target.met_by(judged) else "**missed**"
        return self._line([row.title, _quantity(figure, row.unit), baseline, ratio, _target(row), result])

    def failed_line(self, row: Row) -> str:
        return self._line([row.title, "**did not run**", "", "", _target(row), ""])

    def _line(self, cells: list[str]) -> str:
        return f"| {' | '.join(cells if self.shows_targets else cells[:-2])} |"


def round_line(row: Row, one: Round) -> str:
    text = f"{row.name}: {_quantity(one.figure, row.unit)}"
    if one.baseline is not None:
        text += f" beside {_quantity(one.baseline, row.unit)}, {one.figure / one.baseline:.2f}x"
    if one.core_to_core_ns is not None:
        text += f", cores {one.core_to_core_ns:.0f} ns apart"
    return text


def machine(use: Instruments) -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)$", cpuinfo, re.MULTILINE)
    kind = "virtual CPUs" if " hypervisor" in cpuinfo else "CPUs"
    system = platform.freedesktop_os_release().get("PRETTY_NAME", "Linux")
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} {kind}, pinned to {use.cpus[0]} and "
        f"{use.cpus[1]}. {system}, Linux {platform.release().split('-')[0]}, UCX {use.ucx_version}."
    )


def placement(rounds: list[Round]) -> str:
    seen = [one.core_to_core_ns for one in rounds if one.core_to_core_ns is not None]
    if not seen:
        return ""
    return (
        f"\nOne cache line took {min(seen):.0f} to {max(seen):.0f} ns between the two cores "
        f"(median {statistics.median(seen):.0f} ns).\n"
    )
