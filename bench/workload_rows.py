"""Cold buffers and a receiver that reads, which perftest lacks: `anyverbs bench` beside UCX under the same load."""

from bench.instruments import Instruments
from bench.rows import FEW_ROUNDS, GB_PER_S, GIB, KIB, MIB, Baseline, Row, at_least, size_name, size_tag

_WORKLOADS = {
    "reused": "reused buffers",
    "cold": "cold buffers",
    "consume": "read on arrival",
    "cold-consume": "cold buffers, read on arrival",
}


def _row(use: Instruments, operation: str, size: int, workload: str, *, shareable: bool = False) -> Row:
    cold, consume = "cold" in workload, "consume" in workload
    flags = ["--cold"] * cold + ["--consume"] * consume + ["--shareable"] * shareable
    return Row(
        f"workload-{workload}-{operation}{'-shareable' * shareable}-{size_tag(size)}",
        f"`anyverbs bench {operation}{' --shareable' * shareable}`, {size_name(size)}, {_WORKLOADS[workload]}",
        GB_PER_S,
        lambda: use.own_bandwidth(operation, size, *flags),
        Baseline(
            "UCX tagged sends",
            lambda: use.ucx_stream(size, 1500 * MIB // size, cold_bytes=128 * MIB * cold, consume=consume),
        ),
        is_two_core=True,
        rounds=FEW_ROUNDS,
    )


def _pages_row(use: Instruments, operation: str) -> Row:
    page = 32 * KIB
    return Row(
        f"pages-{operation}",
        f"{operation.capitalize()}s of {size_name(page)} pages, scattered over 1 GiB",
        GB_PER_S,
        lambda: use.scale("pages", operation, page, GIB, *use.cpus, 1)["bytes_per_second"],
        Baseline("UCX tagged sends", lambda: use.ucx_stream(page, GIB // page, cold_bytes=GIB)),
        at_least(1.5),
        is_two_core=True,
        rounds=FEW_ROUNDS,
    )


def workload_rows(use: Instruments) -> list[Row]:
    rows = [_pages_row(use, operation) for operation in ("write", "read")]
    rows += [_row(use, "send", size, workload) for size in (64 * KIB, MIB) for workload in _WORKLOADS]
    for workload in ("cold", "consume"):
        rows += [_row(use, operation, MIB, workload) for operation in ("write", "read")]
        rows.append(_row(use, "write", MIB, workload, shareable=True))
    return rows
