"""A Connection from Python, beside Mooncake's transfer engine, NIXL, hand-written verbs and the kernel's sockets."""

from bench.instruments import Instruments
from bench.rows import FEW_ROUNDS, GB_PER_S, KIB, MIB, NS, Baseline, Measure, Row, Target, at_least, at_most

_PAGE = 32 * KIB
# The weights and biases of 50 transformer layers of width 512, at 16 bits: 600 tensors and 301 MiB.
_STATE_DICT = [3 * MIB // 2, 3 * KIB, MIB // 2, KIB, 2 * MIB, 4 * KIB, 2 * MIB, KIB, KIB, KIB, KIB, KIB] * 50
_LOADS = {
    "pages": ("Writing 4,096 scattered pages of 32 KiB", [_PAGE, 4096 * _PAGE]),
    "tensors": ("Reading a state dict of 600 tensors", _STATE_DICT),
}


def _transfer_rows(use: Instruments, load: str) -> list[Row]:
    title, sizes = _LOADS[load]

    def moved_by(library: str, cores: str = "free") -> Measure:
        return lambda: use.python("transfers.py", cores, library, load, *sizes)["bytes_per_second"]

    def row(name: str, rival: str, theirs: Measure, bound: float, cores: str = "free") -> Row:
        ours, baseline = moved_by("anyverbs", cores), Baseline(rival, theirs)
        name, what = f"connection-{load}-{name}", title if cores == "free" else "The same, pinned"
        return Row(name, what, GB_PER_S, ours, baseline, at_least(bound), True, rounds=FEW_ROUNDS)

    in_c = ["pages", "write", *sizes, *use.cpus, 21] if load == "pages" else ["pieces", "read", *use.cpus, 21, *sizes]
    return [
        row("mooncake", "Mooncake", moved_by("mooncake"), 1),
        row("nixl", "NIXL", moved_by("nixl"), 1),
        row("c", "verbs in C", lambda: use.scale(*in_c)["bytes_per_second"], 0.9, "pinned"),
    ]


def _message_row(
    use: Instruments, name: str, title: str, mode: str, rival: str, target: Target | None, cores: int = 2
) -> Row:
    unit, figure = (GB_PER_S, "bytes_per_second") if mode == "large" else (NS, "ns")

    def over(library: str) -> Measure:
        return lambda: use.python("python_messages.py", mode, library, cores=cores)[figure]

    return Row(f"connection-{name}", title, unit, over("anyverbs"), Baseline(rival, over("socket")), target, True)


def connection_rows(use: Instruments) -> list[Row]:
    trip = "Processor time of an asyncio round trip, 8 B"
    return [
        *_transfer_rows(use, "pages"),
        *_transfer_rows(use, "tensors"),
        _message_row(use, "large", "`send` of 64 MiB", "large", "a Unix socket", at_least(1)),
        _message_row(use, "asyncio", trip, "round-trip", "asyncio's TCP streams", at_most(1)),
        _message_row(use, "asyncio-one-core", "The same on one core", "round-trip", "the same", at_most(1), cores=1),
    ]
