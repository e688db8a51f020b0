"""Endpoint beside hand-written verbs, and its libfabric provider beside libfabric's own."""

import functools
import re
from dataclasses import replace

from bench.instruments import Instruments
from bench.ports import LOOPBACK, free_port
from bench.processes import RunError, run, run_pair
from bench.rows import NS, Baseline, Measure, Row, Unit, at_most

_PINGS = 200_000


def _overhead(use: Instruments, name: str, *arguments: str) -> Measure:
    def measure() -> float:
        text = run([*use.launcher, use.build / "bench/endpoint-overhead", *arguments], use.cpus[0])
        if found := re.search(rf"^{name} (-?[\d.]+)$", text, re.MULTILINE):
            return float(found[1])
        raise RunError(f"no {name} in:\n{text}")

    return measure


def _pingpong(use: Instruments, provider: str, fabric: str) -> float:
    """Nanoseconds one way, with the libfabric that lies beside the UCX in use."""
    port = free_port()
    settings = [f"LD_LIBRARY_PATH={use.ucx_folder.parent / 'lib'}", "FI_LOG_LEVEL=info", "FI_LOG_PROV=core"]
    settings.append("FI_EFA_USE_DATA_PATH_DIRECT=0")  # On the rings, the row would measure the wait for a doorbell.
    command = [*use.launcher, "env", *settings, "fi_pingpong", "-p", provider, "-e", "rdm", "-S", 8, "-I", _PINGS]
    text = run_pair([*command, "-B", port], [*command, "-P", port, LOOPBACK], port, use.cpus)
    # This fi_pingpong cannot name a fabric, so the log must tell.
    if f"Opened fabric: {fabric}\n" not in text:
        raise RunError(f"libfabric did not choose the fabric {fabric}; efa-direct needs version 2.1 or later")
    for fields in (line.split() for line in text.splitlines()):
        if len(fields) == 8 and fields[0] == "8":
            return 8e3 / float(fields[5])  # Its megabytes per second have more digits than its microseconds.
    raise RunError(f"no usable result in:\n{text}")


def endpoint_rows(use: Instruments) -> list[Row]:
    efa, mlx5 = replace(use, nic="efa"), replace(use, nic="mlx5")

    def added(name: str, title: str, on: Instruments, *arguments: str) -> Row:
        measure = _overhead(on, "added_ns", *arguments)
        return Row(f"endpoint-{name}", f"Endpoint, added to an operation: {title}", NS, measure, target=at_most(20))

    def latency(name: str, on: Instruments, provider: str, rival: str, bound: float) -> Row:
        ours = functools.partial(_pingpong, on, "anyverbs", "anyverbs")
        theirs = Baseline(rival, functools.partial(_pingpong, on, provider, rival))
        title = f"`fi_pingpong`, 8 B, on `{on.nic}`"
        return Row(f"provider-{name}", title, NS, ours, theirs, at_most(bound), is_two_core=True)

    peers = _overhead(mlx5, "bytes_per_peer", "peers")
    return [
        added("srd", "SRD", efa, "reliable", "named"),
        added("dc", "DC", mlx5, "reliable", "unnamed"),
        added("dc-named", "DC, naming senders", mlx5, "reliable", "named"),
        added("ud", "UD", use, "datagram", "named"),
        Row("endpoint-peers", "Endpoint, 10,000 peers: memory for each", Unit("B", 1), peers, target=at_most(256)),
        latency("efa-direct", efa, "efa", "efa-direct", 1),
        latency("shm", efa, "shm", "shm", 0.5),
        latency("shm-dc", mlx5, "shm", "shm", 0.5),
    ]
