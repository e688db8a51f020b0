"""Triggered queues: what preparing costs, and each kind of stream beside the same lists run by the CPU."""

import dataclasses
import functools
import shutil
import subprocess

from bench.instruments import Instruments
from bench.rows import NS, Baseline, Measure, Row, Unit, at_most

US = Unit("µs", 1e3)
OPERATIONS = Unit("operations", 1)


def _figure(use: Instruments, program: str, *arguments: str, name: str = "ns_per_iteration") -> Measure:
    return lambda: use.triggered(program, *arguments)[name]


def _stream_rows(use: Instruments, program: str, stream: str) -> list[Row]:
    def row(name: str, title: str, *arguments: str) -> Row:
        baseline = Baseline("CPU-driven", _figure(use, program, *arguments, "cpu_driven=1"))
        return Row(f"{program}-{name}", f"{title}, {stream}", US, _figure(use, program, *arguments), baseline)

    return [
        row("ping-pong", "Triggered compute and exchange, 1 KiB, UD", "ping-pong"),
        row("loopback", "Triggered loopback, 1 KiB, UD", "loopback"),
        row("poll", "Releasing a blocked stream", "poll"),
    ]


def _has_gpu() -> bool:
    tools = shutil.which("nvcc") and shutil.which("nvidia-smi")
    return bool(tools) and subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).returncode == 0


def triggered_rows(use: Instruments) -> list[Row]:
    use = dataclasses.replace(use, nic="mlx5")
    prepare = functools.partial(_figure, use, "triggered", "prepare")
    return [
        Row("triggered-prepare", "Preparing a triggered send", NS, prepare(), target=at_most(50)),
        Row(
            "triggered-send-operations",
            "Stream operations for a batch of 256 sends",
            OPERATIONS,
            prepare("iterations=1", name="operations_per_batch"),
            target=at_most(3),
        ),
        Row(
            "triggered-wait-operations",
            "Stream operations for a wait",
            OPERATIONS,
            prepare("iterations=1", name="operations_per_wait"),
            target=at_most(2),
        ),
        *_stream_rows(use, "triggered", "host stream"),
        *(_stream_rows(use, "triggered-cuda", "CUDA stream") if _has_gpu() else []),
    ]
