"""Raw Ethernet frames beside UD, and what more flow rules cost."""

from dataclasses import replace

from bench.instruments import Instruments
from bench.rows import MILLIONS_PER_S, Baseline, Measure, Row, at_least


def frame_rows(use: Instruments) -> list[Row]:
    on_ethernet = replace(use, options=("--link", "ethernet"))

    def rate(rules: int) -> Measure:
        return lambda: on_ethernet.frame_rate(rules)

    def row(name: str, title: str, rules: int, baseline: Baseline, bound: float) -> Row:
        return Row(name, title, MILLIONS_PER_S, rate(rules), baseline, at_least(bound), is_two_core=True)

    return [
        row("frames-rate", "64 B frames that arrive", 1, Baseline("UD", rate(0)), 0.5),
        row("frames-rules", "The same, to 10,000 exact rules in turn", 10_000, Baseline("one rule", rate(1)), 0.9),
    ]
