"""What the tools for inspection cost."""

from bench.instruments import Instruments
from bench.rows import Row


def inspect_rows(use: Instruments) -> list[Row]:
    return []
