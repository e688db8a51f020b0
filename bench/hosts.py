"""Hosts on a private network, made of namespaces that any user may create and that vanish with their maker."""

import contextlib
import re
import shlex
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

INTERFACE = "eth0"
_TIME_LIMIT_S = 30
_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


class NetworkError(Exception):
    """The system refused a namespace, or a command that sets one up."""


@dataclass(frozen=True)
class Host:
    network: "Network"
    number: int
    pid: int  # Of the process that keeps its namespaces alive.

    @property
    def ipv4(self) -> str:
        return f"192.0.2.{self.number}"

    @property
    def ipv6(self) -> str:
        return f"2001:db8::{self.number}"

    @property
    def namespace(self) -> str:
        return f"/proc/{self.pid}/ns/net"

    @property
    def as_administrator(self) -> list[str]:
        """Goes before a command. Its powers end at this network."""
        return ["nsenter", f"--target={self.pid}", "--user", "--net", "--uts", "--preserve-credentials"]

    @property
    def as_user(self) -> list[str]:
        """Goes before a command, which gets no capability at all."""
        return [*self.as_administrator, *self.network.dropping_powers]

    def administer(self, script: str) -> str:
        return self.network.call([*self.as_administrator, "sh", "-ec", script])

    def await_carrier(self, interface: str) -> None:
        deadline = time.monotonic() + _TIME_LIMIT_S
        # A TAP interface stays in the unknown state.
        while not re.search("LOWER_UP.* state (UP|UNKNOWN)", self.administer(f"ip link show {interface}")):
            if time.monotonic() > deadline:
                raise NetworkError(f"{interface} did not come up in {_TIME_LIMIT_S} s")
            time.sleep(0.01)


class Network(contextlib.ExitStack):
    """`owner` holds arguments for subprocess that name the user who will start the hosts' programs."""

    def __init__(self, mtu: int, owner: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.mtu = mtu
        self._options = {"env": {"PATH": _PATH}, "cwd": "/", "text": True, **(owner or {})}
        self._count = 0
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.switch = Host(self, 254, self._hold(["unshare", "--map-root-user", "--net", "--uts"]))
            user = self._hold([*self.switch.as_administrator, "unshare", "--map-user=1000", "--map-group=1000"])
            self.dropping_powers = ["nsenter", f"--target={user}", "--user", "--preserve-credentials"]
            self.switch.administer(
                f"ip link set lo up; ip link add bridge0 mtu {mtu} up type bridge mcast_snooping 0;"
                f"ip address add {self.switch.ipv4}/24 dev bridge0"
            )
            on_failure.pop_all()

    def add_host(self) -> Host:
        """A host whose veth leads to the bridge."""
        host = self._new_host()
        port = f"port{host.number}"
        self.switch.administer(
            f"ip link add {port} mtu {self.mtu} master bridge0 up type veth peer {INTERFACE} netns {host.pid}"
        )
        self._configure(host)
        host.await_carrier(INTERFACE)
        self.switch.await_carrier(port)
        return host

    def add_cabled_pair(self) -> tuple[Host, Host]:
        """Two hosts with nothing but one veth between them."""
        pair = self._new_host(), self._new_host()
        pair[0].administer(f"ip link add {INTERFACE} type veth peer {INTERFACE} netns {pair[1].pid}")
        return self._bring_up(pair)

    def add_distant_pair(self, delay_line: Path, round_trip_ms: int) -> tuple[Host, Host]:
        """Two hosts at the ends of that program."""
        pair = self._new_host(), self._new_host()
        ends = [f"end{host.number}" for host in pair]
        self._keep([*self.switch.as_administrator, str(delay_line), *ends, str(round_trip_ms * 500)])
        for host, end in zip(pair, ends, strict=True):
            self.switch.administer(f"ip link set {end} netns {host.pid} name {INTERFACE}")
        return self._bring_up(pair)

    def call(self, words: Sequence[str]) -> str:
        result = subprocess.run(words, capture_output=True, timeout=_TIME_LIMIT_S, check=False, **self._options)
        if result.returncode != 0:
            raise NetworkError(f"`{shlex.join(words)}` failed: {result.stderr.strip()}")
        return str(result.stdout)

    def _new_host(self) -> Host:
        self._count += 1
        return Host(self, self._count, self._hold([*self.switch.as_administrator, "unshare", "--net", "--uts"]))

    def _bring_up(self, pair: tuple[Host, Host]) -> tuple[Host, Host]:
        for host in pair:
            self._configure(host)
        for host in pair:
            host.await_carrier(INTERFACE)
        return pair

    def _configure(self, host: Host) -> None:
        # Every address is given by hand, so that none is still being probed when a program starts.
        host.administer(
            f"""hostname host{host.number}
            ip -batch - <<END
            link set lo up
            link set {INTERFACE} mtu {self.mtu} addrgenmode none
            link set {INTERFACE} up
            address add {host.ipv4}/24 dev {INTERFACE}
            address add fe80::{host.number}/64 dev {INTERFACE} nodad
            address add {host.ipv6}/64 dev {INTERFACE} nodad\nEND"""
        )

    def _hold(self, words: Sequence[str]) -> int:
        return self._keep([*words, "sh", "-c", "echo ready; exec cat"])

    def _keep(self, command: Sequence[str]) -> int:
        """Starts a process that says "ready", and lives until its input closes, which our death also brings about."""
        pipe = subprocess.PIPE
        holder = self.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, **self._options)
        )
        answer = holder.stdout.readline().strip() if holder.stdout else ""
        if answer != "ready":
            raise NetworkError(f"`{shlex.join(command)}` failed: {answer}")
        return holder.pid
