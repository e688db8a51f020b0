"""Runs between two hosts on one veth: the RoCEv2 link, and TCP beside it."""

import json
import re
from dataclasses import dataclass

from bench.hosts import INTERFACE, Network, NetworkError
from bench.instruments import Instruments, column
from bench.processes import Command, RunError, run_pair

_PORT = 18515  # The hosts are new, so any port is free.
_SERVER = "192.0.2.1"


@dataclass(frozen=True)
class Wire:
    use: Instruments
    mtu: int

    def write_bandwidth(self, size: int, iterations: int) -> float:
        return size * self._perftest(["ib_write_bw", "--noPeak"], size, iterations, 4) * 1e6

    def send_latency(self, size: int, iterations: int) -> float:
        """The mean, which is all that fi_pingpong reports."""
        return self._perftest(["ib_send_lat"], size, iterations, 5) * 1e3

    def tcp_bandwidth(self, total: int) -> float:
        command = ["iperf3", "--port", _PORT]
        text = self._run([*command, "--server", "--one-off"], [*command, "--json", "-n", total, "--client", _SERVER])
        return float(json.loads(text)["end"]["sum_received"]["bits_per_second"]) / 8

    def libfabric_latency(self, size: int, iterations: int) -> float:
        # conda-forge ships the library without its tools.
        library = f"LD_LIBRARY_PATH={self.use.ucx_folder.parent / 'lib'}"
        command = ["env", library, "fi_pingpong", "-p", "tcp", "-e", "msg", "-d", INTERFACE]
        command += ["-S", str(size), "-I", str(iterations)]
        text = self._run([*command, "-B", _PORT], [*command, "-P", _PORT, _SERVER])
        if found := re.search(rf"^{size} .* ([\d.]+) +[\d.]+$", text, re.MULTILINE):
            return float(found[1]) * 1e3
        raise RunError(f"no usable result in:\n{text}")

    def _perftest(self, tool: list[str], size: int, iterations: int, index: int) -> float:
        launcher = [self.use.build / "bin/anyverbs", "run", "--net", INTERFACE, "--"]
        command = [*launcher, *tool, "--CPU-freq", "-x", 1, "-p", _PORT, "-s", size, "-n", iterations]
        return column(self._run(command, [*command, _SERVER]), [size, iterations], index)

    def _run(self, server: Command, client: Command) -> str:
        try:
            with Network(self.mtu) as network:
                first, second = network.add_cabled_pair()
                return run_pair([*first.as_user, *server], [*second.as_user, *client], _PORT, self.use.cpus)
        except NetworkError as error:
            raise RunError(f"cannot make two hosts out of namespaces: {error}") from error
