"""Simulated hosts for a test, driven through the `anyverbs` command."""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any, Self

from anyverbs.__main__ import PROGRAM

Command = Sequence[str | os.PathLike[str]]


class Cluster:
    """The hosts host0, host1... of one fabric. The fixture `anyverbs_cluster` makes one."""

    def __init__(self, fabric: str, hosts: int, options: Sequence[str]) -> None:
        self.hosts = hosts
        self.faults: list[ClusterFault] = []
        self._fabric = f"--fabric={fabric}"
        self._options = [self._fabric, *(word for word in options if not word.startswith("--fault="))]
        self._started: list[subprocess.Popen[Any]] = []
        self._leaders: list[subprocess.Popen[bytes]] = []
        try:
            holder = self._lead([PROGRAM, "fault", self._fabric, "hold"])
            assert holder.stdout is not None
            holder.stdout.readline()
            equipment = [word for word in options if word.startswith(("--nic=", "--link="))]
            self._command("run", *equipment, "--hosts", str(hosts), "true")
            for rules in (word.removeprefix("--fault=") for word in options if word.startswith("--fault=")):
                for rule in filter(str.strip, rules.split(";")):
                    self.fault(rule)
        except BaseException:
            self.close()
            raise

    def start(self, host: int, command: Command, **popen_arguments: Any) -> subprocess.Popen[Any]:
        """Starts a program on one host. The other arguments go to subprocess.Popen."""
        if not 0 <= host < self.hosts:
            raise ValueError(f"host is {host}, and the cluster has hosts 0 to {self.hosts - 1}")
        if isinstance(command, str):
            raise TypeError("command must be a list of words. For a shell's line, use ['sh', '-c', line]")
        environment = {**(popen_arguments.pop("env", None) or os.environ), "ANYVERBS_HOSTS": str(self.hosts)}
        words = [PROGRAM, "run", *self._options, "--host", str(host), "--", *command]
        return self._launch(words, {**popen_arguments, "env": environment})

    def run(self, command: Command, timeout: float | None = 60) -> list[str]:
        """Runs a program once on each host, and gives what each has printed. If one fails, it ends the others and
        raises CalledProcessError."""
        words = [PROGRAM, "run", *self._options, "--hosts", str(self.hosts), "--", *command]
        process = self._launch(words, {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE})
        output = process.communicate(timeout=timeout)[0].decode(errors="replace")
        if process.returncode != 0:
            print(output, end="")
            raise subprocess.CalledProcessError(process.returncode, list(command), output)
        printed = [""] * self.hosts
        for line in output.split("\n")[:-1]:
            label, _, text = line.partition(": ")
            printed[int(label.removeprefix("host"))] += text + "\n"
        return printed

    def fault(self, rule: str) -> "ClusterFault":
        """Sets a rule for all processes, as `anyverbs fault set` does. Raises ValueError for a bad one."""
        if ";" in rule.strip("; "):
            raise ValueError(f"{rule!r} is several rules. Set one at a time")
        self.faults.append(ClusterFault(self, rule, int(self._command("fault", "set", rule))))
        return self.faults[-1]

    def close(self) -> None:
        """Ends all that it has started."""
        for leader in self._leaders:
            os.killpg(leader.pid, signal.SIGKILL)
        for process in (*self._started, *self._leaders):
            with contextlib.suppress(BrokenPipeError), process:  # Closes its pipes.
                process.kill()
        self._started, self._leaders = [], []

    def _launch(self, words: Command, arguments: dict[str, Any]) -> subprocess.Popen[Any]:
        self._started.append(subprocess.Popen(words, **{"process_group": self._lead(["cat"]).pid, **arguments}))
        return self._started[-1]

    def _lead(self, words: Command) -> subprocess.Popen[bytes]:
        """Starts the leader of a new process group. It keeps the group's id ours, and ends if this process dies."""
        self._leaders.append(subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0))
        return self._leaders[-1]

    def _command(self, subcommand: str, *words: str) -> str:
        result = subprocess.run(
            [PROGRAM, subcommand, self._fabric, *words], capture_output=True, text=True, check=False
        )
        if result.returncode != 0:
            raise ValueError(result.stderr.removeprefix("anyverbs: ").partition("\nSee ")[0])
        return result.stdout


class ClusterFault:
    """A rule that holds for a whole cluster until it is lifted."""

    def __init__(self, cluster: Cluster, rule: str, number: int) -> None:
        self.rule = rule
        self._cluster = cluster
        self._number: int | None = number
        self._fired = 0

    @property
    def fired(self) -> int:
        """How often it has fired on all hosts, also after it is lifted."""
        if self._number is not None:
            listed = json.loads(self._cluster._command("fault", "list", "--json"))["rules"]
            self._fired = next((rule["fired"] for rule in listed if rule["id"] == self._number), self._fired)
        return self._fired

    def lift(self) -> None:
        if self._number is not None:
            self._fired = self.fired
            self._cluster._command("fault", "lift", str(self._number))
            self._number = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.lift()

    def __repr__(self) -> str:
        return f"ClusterFault({self.rule!r})"
