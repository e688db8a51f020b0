"""The sweeps by message size as SVG files, with both axes logarithmic."""

import math
import statistics
from pathlib import Path

from bench.rounds import Round
from bench.rows import Row, size_name

_WIDTH, _HEIGHT = 640, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 610, 40, 305
_STYLES = ('stroke="#0b62c4"', 'stroke="#c4570b" stroke-dasharray="6 3"')

Curve = dict[int, float]  # The figure at each size.


def _text(x: float, y: float, anchor: str, words: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def _line(style: str, *points: tuple[float, float]) -> str:
    return f'<polyline fill="none" {style} points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}"/>'


def _svg(title: str, curves: dict[str, Curve]) -> str:
    sizes = sorted({size for curve in curves.values() for size in curve})
    figures = [figure for curve in curves.values() for figure in curve.values()]
    steps = [step * 10.0**power for power in range(-6, 12) for step in (1, 2, 5)]
    low, high = max(step for step in steps if step <= min(figures)), min(step for step in steps if step > max(figures))

    def x(size: int) -> float:
        return _LEFT + (_RIGHT - _LEFT) * math.log(size / sizes[0]) / math.log(max(sizes[-1] / sizes[0], 2))

    def y(figure: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * math.log(figure / low) / math.log(high / low)

    parts = [f"<title>{title}</title>", '<rect width="100%" height="100%" fill="white"/>']
    parts.append(_text(_LEFT, 22, "start", title))
    for step in steps[steps.index(low) : steps.index(high) + 1]:
        parts.append(_line('stroke="#ddd"', (_LEFT, y(step)), (_RIGHT, y(step))))
        parts.append(_text(_LEFT - 8, y(step) + 4, "end", f"{step:,.10g}"))
    for size in sizes[:: math.ceil(len(sizes) / 10)]:
        parts.append(_line('stroke="#ddd"', (x(size), _TOP), (x(size), _BOTTOM)))
        parts.append(_text(x(size), _BOTTOM + 20, "middle", size_name(size)))
    for left, style, (name, curve) in zip((390, 500), _STYLES, curves.items(), strict=True):
        pen = f'{style} stroke-width="2"'
        parts.append(_line(pen, *((x(size), y(figure)) for size, figure in curve.items())))
        parts += [_line(pen, (left, 18), (left + 24, 18)), _text(left + 30, 22, "start", name)]
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    return "\n".join([f'<svg {frame} font-family="sans-serif" font-size="12">', *parts, "</svg>\n"])


def write(results: dict[Row, list[Round]], folder: Path) -> None:
    plots: dict[tuple[str, str], dict[str, Curve]] = {}
    for row, rounds in results.items():
        if row.point is None or row.baseline is None:
            continue
        curves = plots.setdefault((row.point.plot, row.unit.name), {})
        ours, theirs = [one.figure for one in rounds], [one.baseline for one in rounds if one.baseline is not None]
        for name, figures in (("anyverbs", ours), (row.baseline.title.replace("`", ""), theirs)):
            curves.setdefault(name, {})[row.point.size] = statistics.median(figures) / row.unit.size
    for (plot, unit), curves in plots.items():
        title = f"{plot.replace('-', ' ').capitalize()} by message size, in {unit}"
        (folder / f"{plot}.svg").write_text(_svg(title, curves))
