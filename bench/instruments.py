"""One run of each measuring program, converted to common units: ns, bytes per second, messages per second."""

import contextlib
import functools
import json
import math
import os
import re
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from bench.ports import LOOPBACK, free_port
from bench.processes import Command, RunError, run, run_pair

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# The "MB" of perftest and UCX. Rates come from that column, because their own has few digits for large messages.
_MEBIBYTE = 1 << 20


def _figures(text: str) -> dict[str, float]:
    return {name: float(value) for name, value in re.findall(r"^(\w+) (-?[\d.]+)$", text, re.MULTILINE)}


def column(text: str, first_fields: list[int], index: int) -> float:
    """A figure from the result line that starts with the given numbers."""
    expected = [str(field) for field in first_fields]
    for line in text.splitlines():
        fields = line.replace(",", " ").split()
        if fields[: len(expected)] == expected and len(fields) > index and 0 < float(fields[index]) < math.inf:
            return float(fields[index])
    raise RunError(f"no usable result in:\n{text}")


def _spawn_seconds(command: list[str]) -> float:
    start = time.perf_counter()
    status = os.waitpid(os.posix_spawn(command[0], command, os.environ), 0)[1]
    elapsed = time.perf_counter() - start
    if status != 0:
        raise RunError(f"`{' '.join(command)}` ended with wait status {status}")
    return elapsed


@dataclass(frozen=True)
class Instruments:
    build: Path
    ucx_folder: Path
    cpus: tuple[int, int]
    nic: str = "generic"
    options: tuple[str, ...] = ()  # Of `anyverbs run`.

    @property
    def launcher(self) -> list[str]:
        options = ["--nic", self.nic, "--fabric", f"bench-{os.getpid()}", *self.options]
        return [str(self.build / "bin/anyverbs"), "run", *options, "--"]

    @functools.cached_property
    def ucx_version(self) -> str:
        found = re.search(r"\d+\.\d+\.\d+", run([self.ucx_folder / "ucx_info", "-v"]))
        return found[0] if found else "of unknown version"

    def perftest_latency(self, tool: str, size: int, iterations: int, *, shareable: bool = False) -> float:
        # In microseconds perftest would round the median to 10 ns.
        text = self._perftest([*tool.split(), "--report-cycles"], size, iterations, shareable)
        return column(text, [size, iterations], 4) / self._cycles_per_ns

    def perftest_rate(self, tool: str, size: int, iterations: int, *, shareable: bool = False) -> float:
        # Finding the peak takes time quadratic in the iterations.
        text = self._perftest([*tool.split(), "--noPeak"], size, iterations, shareable)
        return column(text, [size, iterations], 3) * _MEBIBYTE / size

    def ucx_latency(self, size: int, iterations: int) -> float:
        return column(self._ucx("tag_lat", size, iterations), [iterations], 1) * 1e3

    def ucx_mean_latency(self, transport: str, iterations: int) -> float:
        """Of 8 B. A median would hide the time slices that a thread loses on a shared core."""
        device = "lo" if transport == "tcp" else f"{self.nic}_0:1"
        launcher = [] if transport == "tcp" else self.launcher
        text = self._ucx("tag_lat", 8, iterations, [*launcher, "env", f"UCX_NET_DEVICES={device}"], transport)
        return column(text, [iterations], 3) * 1e3

    def ucx_rate(self, size: int, iterations: int) -> float:
        return column(self._ucx("tag_bw", size, iterations), [iterations], 5) * _MEBIBYTE / size

    def ucx_stream(self, size: int, messages: int, *, cold_bytes: int, consume: bool = False) -> float:
        """Bytes per second."""
        arguments = [*self.cpus, size, messages, cold_bytes, int(consume)]
        return _figures(run(["env", "UCX_TLS=sm", self._ucx_stream_program, *arguments]))["bytes_per_second"]

    def own_bandwidth(self, operation: str, size: int, *flags: str) -> float:
        options = ["--size", size, "--cpus", self._cpu_list, "--json", *flags]
        text = run([*self.launcher, self.build / "lib/anyverbs/anyverbs-bench", operation, *options])
        report, _ = json.JSONDecoder().raw_decode(text, text.index("{"))  # Its progress comes first.
        return float(report["results"][0]["bytes_per_second"])

    def ping_pong(self, medium: str, iterations: int) -> float:
        return self._machine(medium, *self.cpus, iterations)["cycles"] / self._cycles_per_ns

    def copy_rate(self, method: str, size: int, iterations: int) -> float:
        return self._machine(method, *self.cpus, iterations, size)["bytes_per_second"]

    def scale(self, *arguments: object) -> dict[str, float]:
        return _figures(run([*self.launcher, self.build / "bench/verbs-scale", *arguments]))

    def all_to_all_rate(self, processes: int, rounds: int) -> float:
        """Messages per second, of all processes together. They share the two CPUs."""
        confined = ["taskset", "-c", self._cpu_list, *self.launcher]
        text = run([*confined, self.build / "bench/verbs-scale", "all-to-all", processes, rounds])
        return _figures(text)["messages_per_second"]

    def api_overhead(self, mode: str) -> dict[str, float]:
        return _figures(run([*self.launcher, self.build / "bench/api-overhead", mode], self.cpus[0]))

    def python(self, program: str, *arguments: object, cores: int = 2) -> dict[str, float]:
        """The interpreter is the one that ./dev has set up. UCX, which NIXL uses, must not take shared memory."""
        confined = ["taskset", "-c", ",".join(map(str, self.cpus[:cores]))]
        variables = ["env", f"PYTHONPATH={self.build / 'python'}", "UCX_TLS=rc"]
        python = [self.build.parent / "python-tools/bin/python", Path(__file__).parent / "programs" / program]
        return _figures(run([*confined, *self.launcher, *variables, *python, *arguments]))

    def python_writes(self, library: str, mode: str, size: int, writes: int, memory: str = "shareable") -> float:
        options = ["--memory", memory, "--cpus", *self.cpus]
        return self.python("python_writes.py", library, mode, size, writes, *options)["writes_per_second"]

    def mlx5_direct(self, what: str, *arguments: object) -> dict[str, float]:
        return _figures(run([*self.launcher, self.build / "bench/mlx5-direct", what, *self.cpus, *arguments]))

    def frame_rate(self, rules: int) -> float:
        """Messages that arrive each second. Without rules they are UD sends."""
        return _figures(run([*self.launcher, self.build / "bench/frames", *self.cpus, rules]))["messages_per_second"]

    def triggered(self, program: str, *arguments: str) -> dict[str, float]:
        return _figures(run([*self.launcher, self.build / "bench" / program, *arguments]))

    def launcher_seconds(self, starts: int) -> float:
        """What the launcher adds to a program that does nothing."""
        program = ["/bin/true"]
        added = (_spawn_seconds([*self.launcher, *program]) - _spawn_seconds(program) for _ in range(starts))
        return statistics.median(added)

    @property
    def _cpu_list(self) -> str:
        return ",".join(map(str, self.cpus))

    @functools.cached_property
    def _ucx_stream_program(self) -> Path:
        """It is compiled here, because only now is it known which UCX is in use."""
        home, program = self.ucx_folder.parent, self.build / "bench/ucx-stream"
        if not (home / "include/ucp").is_dir():
            raise RunError(f"{home}/include has no ucp folder; install UCX's headers, as in libucx-dev")
        libraries = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lucp", "-lucs"]
        source = Path(__file__).parent / "programs/ucx_stream.c"
        run(["cc", "-O2", f"-I{home}/include", source, "-o", program, *libraries])
        return program

    @functools.cached_property
    def _cycles_per_ns(self) -> float:
        return self._machine("cycle-rate")["cycles_per_ns"]

    def _machine(self, *arguments: object) -> dict[str, float]:
        return _figures(run([self.build / "bench/machine-limits", *arguments]))

    def _perftest(self, tool: list[str], size: int, iterations: int, shareable: bool) -> str:
        port = free_port()
        command = [*self.launcher, *tool, "--CPU-freq", "-p", port, "-s", size, "-n", iterations]
        with contextlib.ExitStack() as files:

            def memory() -> list[str]:
                if not shareable:
                    return []
                file = files.enter_context(tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="anyverbs-bench-"))
                os.posix_fallocate(file.fileno(), 0, 4 * max(size, _PAGE_BYTES))
                return [f"--mmap={file.name}"]

            return run_pair([*command, *memory()], [*command, *memory(), LOOPBACK], port, self.cpus)

    def _ucx(self, test: str, size: int, iterations: int, prefix: Command = (), transport: str = "sm") -> str:
        port = free_port()
        command = [*prefix, "env", f"UCX_TLS={transport}", self.ucx_folder / "ucx_perftest", "-p", port]
        options = ["-t", test, "-s", size, "-n", iterations, "-w", iterations // 20 + 1, "-f", "-v"]
        return run_pair(command, [*command, LOOPBACK, *options], port, self.cpus)
