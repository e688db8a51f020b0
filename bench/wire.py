"""Runs between two hosts, on one cable or simulated: the RoCEv2 link, and TCP beside it."""

import json
import re
from dataclasses import dataclass, replace

from bench.hosts import INTERFACE, Host, Network, NetworkError
from bench.instruments import Instruments, column
from bench.ports import LOOPBACK, free_port
from bench.processes import Command, RunError, run_pair


@dataclass(frozen=True)
class Wire:
    use: Instruments
    mtu: int
    loss_percent: int = 0  # In each direction.
    has_bursts: bool = True  # A burst crosses whole, and is lost whole.
    round_trip_ms: int = 0

    _server = "192.0.2.1"
    _interface = INTERFACE

    def write_bandwidth(self, size: int) -> float:
        """Over two seconds, after one to gather speed."""
        text = self._perftest(["ib_write_bw", "--duration", 4, "--margin", 1], size)
        return column(text, [size], 3) * (1 << 20)

    def send_latency(self, size: int, iterations: int) -> float:
        """The mean, which is all that fi_pingpong reports."""
        return column(self._perftest(["ib_send_lat", "-n", iterations], size), [size, iterations], 5) * 1e3

    def tcp_bandwidth(self) -> float:
        """Timed in the same way."""
        port = free_port()
        command = ["iperf3", "--port", port]
        client = [*command, "--json", "-C", "reno", "--omit", 1, "--time", 2, "--client", self._server]
        text = self._run([*command, "--server", "--one-off"], client, port)
        return float(json.loads(text)["end"]["sum_received"]["bits_per_second"]) / 8

    def libfabric_latency(self, size: int, iterations: int) -> float:
        # conda-forge ships the library without its tools.
        library = f"LD_LIBRARY_PATH={self.use.ucx_folder.parent / 'lib'}"
        command = ["env", library, "fi_pingpong", "-p", "tcp", "-e", "msg", "-d", self._interface]
        command += ["-S", str(size), "-I", str(iterations)]
        port = free_port()
        text = self._run([*command, "-B", port], [*command, "-P", port, self._server], port)
        if found := re.search(rf"^{size} .* ([\d.]+) +[\d.]+$", text, re.MULTILINE):
            return float(found[1]) * 1e3
        raise RunError(f"no usable result in:\n{text}")

    def _launcher(self, is_server: bool) -> Command:
        return [self.use.build / "bin/anyverbs", "run", "--net", INTERFACE, "--"]

    def _perftest(self, tool: Command, size: int) -> str:
        port = free_port()
        command = [*tool, "--CPU-freq", "-x", 1, "-p", port, "-s", size]
        return self._run([*self._launcher(True), *command], [*self._launcher(False), *command, self._server], port)

    def _lay(self, network: Network) -> tuple[Host, Host]:
        if self.round_trip_ms != 0:
            pair = network.add_distant_pair(self.use.build / "bench/delay-line", self.round_trip_ms)
        else:
            pair = network.add_cabled_pair()
        for host in pair:
            if not self.has_bursts:
                host.administer(f"ethtool --offload {INTERFACE} tso off tx-udp-segmentation off")
            if self.loss_percent != 0:
                host.administer(
                    "nft 'add table inet loss; add chain inet loss arriving { type filter hook input priority 0; };"
                    f"add rule inet loss arriving numgen random mod 100 < {self.loss_percent} drop'"
                )
        return pair

    def _run(self, server: Command, client: Command, port: int) -> str:
        try:
            with Network(self.mtu) as network:
                first, second = self._lay(network)
                return run_pair([*first.as_user, *server], [*second.as_user, *client], port, self.use.cpus)
        except NetworkError as error:
            raise RunError(f"cannot make two hosts out of namespaces: {error}") from error


@dataclass(frozen=True)
class SimulatedWire(Wire):
    """Two simulated hosts, beside TCP on loopback."""

    mtu: int = 4096
    rule: str = ""

    _server = LOOPBACK
    _interface = "lo"

    def _launcher(self, is_server: bool) -> Command:
        rules = ("--fault", self.rule) if self.rule and is_server else ()
        return replace(self.use, options=("--link", "ethernet", "--host", "0" if is_server else "1", *rules)).launcher

    def _run(self, server: Command, client: Command, port: int) -> str:
        return run_pair(server, client, port, self.use.cpus)
