"""Measure the software NIC beside UCX and the machine's own limits, and print a Markdown table."""

import argparse
import os
import sys
from pathlib import Path

from bench import plots, report
from bench.cluster_rows import cluster_rows
from bench.connection_rows import connection_rows
from bench.cpp_rows import cpp_rows
from bench.endpoint_rows import endpoint_rows
from bench.frame_rows import frame_rows
from bench.growth_rows import growth_rows
from bench.inspect_rows import inspect_rows
from bench.instruments import Instruments
from bench.network_rows import network_rows
from bench.processes import RunError
from bench.rounds import Round, take_rounds
from bench.rows import FEW_ROUNDS, Row, all_rows
from bench.speed_rows import speed_rows
from bench.triggered_rows import triggered_rows
from bench.workload_rows import workload_rows

SPEED_ROUNDS = 15
OTHER_ROUNDS = 3

_GROUPS = (
    speed_rows,
    workload_rows,
    network_rows,
    cluster_rows,
    all_rows,
    frame_rows,
    growth_rows,
    cpp_rows,
    connection_rows,
    endpoint_rows,
    triggered_rows,
    inspect_rows,
)
# How the names of the rows in the quick set begin.
_QUICK = (
    "send-",
    "write-bandwidth",
    "read-bandwidth",
    "write-one-core-4kib",
    "read-one-core-4kib",
    "pages-",
    "all-to-all",
    "network-bandwidth-9000",
    "network-loss-of-bursts",
    "network-far",
)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("rows", nargs="*", type=str.lower, metavar="ROW", help="run the rows whose name contains this")
    parser.add_argument("--list", action="store_true", help="name the rows and stop")
    parser.add_argument("--quick", action="store_true", help="the main rows in three rounds: under five minutes")
    parser.add_argument("--targets", action="store_true", help="also show each row's target, and whether it is met")
    rounds = (
        f"default: {FEW_ROUNDS} for sweeps and workloads, {SPEED_ROUNDS} for other two-core rows, else {OTHER_ROUNDS}"
    )
    parser.add_argument("--rounds", type=_count, metavar="N", help=rounds)
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="draw the sweeps there, as SVG files")
    parser.add_argument("--cpus", type=int, nargs=2, metavar="CPU", help="default: the first two allowed")
    parser.add_argument("--verbose", action="store_true", help="print every round to standard error")
    return parser


def _instruments(parser: argparse.ArgumentParser, chosen_cpus: list[int] | None) -> Instruments:
    allowed = sorted(os.sched_getaffinity(0))
    cpus = chosen_cpus or allowed[:2]
    if len(set(cpus) & set(allowed)) != 2:
        parser.error(f"two different CPUs are needed, not {cpus}; this process may use {allowed}")
    build = Path(os.environ.get("ANYVERBS_BUILD", "build/release")).resolve()
    conda = os.environ.get("ANYVERBS_CONDA_ENV")
    return Instruments(build, Path(conda or "/usr", "bin"), (cpus[0], cpus[1]))


def _print_table(use: Instruments, rows: list[Row], options: argparse.Namespace) -> dict[Row, list[Round]]:
    """Returns the rows that ran. A missed target is shown, but is no failure: the machine may be busy."""
    table = report.Table(shows_targets=options.targets)
    count = options.rounds or (OTHER_ROUNDS if options.quick else None)
    print(report.machine(use), "", table.head(), sep="\n", flush=True)
    results: dict[Row, list[Round]] = {}
    for row in rows:
        wanted = count or row.rounds or (SPEED_ROUNDS if row.is_two_core else OTHER_ROUNDS)
        taken: list[Round] = []
        try:
            for one in take_rounds(row, wanted, lambda: use.ping_pong("one-line", 10_000)):
                taken.append(one)
                if options.verbose:
                    print(report.round_line(row, one), file=sys.stderr)
            print(table.line(row, taken), flush=True)
            results[row] = taken
        except RunError as error:
            print(table.failed_line(row), flush=True)
            print(f"{row.name}: {error}", file=sys.stderr)
    print(report.placement([one for rounds in results.values() for one in rounds]), end="")
    return results


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    use = _instruments(parser, options.cpus)
    rows = [row for group in _GROUPS for row in group(use)]
    if options.quick:
        rows = [row for row in rows if row.name.startswith(_QUICK)]
    for word in options.rows:
        if not any(word in row.name for row in rows):
            parser.error(f"no row is named like '{word}'; there are: {', '.join(row.name for row in rows)}")
    rows = [row for row in rows if not options.rows or any(word in row.name for word in options.rows)]
    if options.list:
        print("\n".join(f"{row.name:40}{row.title.replace('`', '')}" for row in rows))
        return 0
    if options.plots and not options.plots.is_dir():
        parser.error(f"--plots needs a folder that exists, not '{options.plots}'")
    if options.plots and not any(row.point for row in rows):
        parser.error("--plots draws the rows named like 'sweep', and none of them was chosen")
    for program in ("bin/anyverbs", "bench/machine-limits", "bench/verbs-scale", "bench/mlx5-direct"):
        if not (use.build / program).exists():
            parser.error(f"{use.build / program} is missing; run ./dev build")
    try:
        results = _print_table(use, rows, options)
    except RunError as error:
        print(error, file=sys.stderr)
        return 1
    if options.plots:
        plots.write(results, options.plots)
    return 0 if len(results) == len(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
