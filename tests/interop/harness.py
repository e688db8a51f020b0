"""Runs third-party programs on the software NIC as an ordinary user, and reads what the NIC counted."""

import collections
import contextlib
import json
import os
import pwd
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
from verdicts import false_errors, false_explanations, lost_race_at_exit

from bench.ports import is_listening

TIME_LIMIT_S = 60
STATUS_CHECK_FAILED = 66


def ordinary_user():
    """Arguments for subprocess that give up root, if we have it."""
    if os.getuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def readable_by_ordinary_user(path):
    return subprocess.run(["test", "-r", path], check=False, **ordinary_user()).returncode == 0


def session_members(session):
    """The live processes of a session. Some clients give their children process groups of their own."""
    members = []
    for pid in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(pid) == session:
                members.append(pid)
    return members


def thread_states(pid):
    states = []
    for thread in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(OSError):
            states.append((thread / "stat").read_text().rpartition(")")[2].split()[0])
    return states


def read_json_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


class Program:
    def __init__(self, words, environment, folder, log):
        self.command = shlex.join(words)
        self.log = log
        self.report = log.with_suffix(".findings")
        with log.open("w") as output:
            self.process = subprocess.Popen(
                words,
                env=environment,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **ordinary_user(),
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def findings(self):
        return read_json_lines(self.report)

    def wait(self, time_limit_s):
        self.wait_until(lambda: self.process.poll() is not None, "end", time_limit_s)

    def finish(self, time_limit_s=TIME_LIMIT_S):
        """Waits for a successful end, and returns the output. What --check found is judged when the test ends."""
        self.wait(time_limit_s)
        found_errors = any(finding["severity"] == "error" for finding in self.findings)
        status = self.process.returncode
        if status != (STATUS_CHECK_FAILED if found_errors else 0) and not lost_race_at_exit(status, self.output):
            pytest.fail(f"status {status} from {self.command}", pytrace=False)
        return self.output

    def wait_until(self, condition, what, time_limit_s=TIME_LIMIT_S):
        deadline = time.monotonic() + time_limit_s
        while True:
            ended = self.process.poll() is not None
            if condition():
                return
            if ended:
                pytest.fail(f"{self.command} ended with {self.process.returncode} and did not {what}", pytrace=False)
            if time.monotonic() > deadline:
                pytest.fail(f"{self.command} did not {what} in {time_limit_s} s", pytrace=False)
            time.sleep(0.01)

    def wait_for_tcp_listener(self, port):
        self.wait_until(lambda: is_listening(port), f"listen on port {port}")

    def wait_until_asleep(self):
        """For servers that listen through the connection manager, which no public table shows."""
        recent = collections.deque(maxlen=10)

        def asleep():
            recent.append({state for pid in session_members(self.process.pid) for state in thread_states(pid)})
            return recent.count({"S"}) == recent.maxlen

        self.wait_until(asleep, "wait for a client")

    def stop(self):
        for pid in session_members(self.process.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()


class Fabric:
    """The programs of one test. They see one another and nobody else."""

    def __init__(self, launcher, folder):
        self.launcher = launcher
        self.folder = folder
        self.nic = "generic"
        self.link = "infiniband"
        self.environment = {"PATH": "/usr/bin:/bin:/usr/sbin:/sbin", "HOME": str(folder), "TMPDIR": str(folder)}
        self.counters_file = folder / "counters.jsonl"
        self.programs = []
        self.clients = {}  # The name of each program that runs under the launcher.
        self.true_failures = []  # What a test expects to be explained, beside the list in verdicts.py.
        self.true_errors = {}  # The same for the errors of --check, by kind.

    def inspect(self, option):
        """Runs all later programs under --check or --chaos."""
        self.environment[f"ANYVERBS_{option.upper()}"] = "1"

    def confine_ucx(self, transport):
        """Leaves UCX one transport, on the NIC that has it. Connected transports add a UD one for their set-up."""
        self.nic = "efa" if transport == "srd" else "mlx5" if transport.endswith("_x") else "generic"
        device = "any" if self.nic == "generic" else self.nic
        self.environment |= {"UCX_TLS": transport, "UCX_NET_DEVICES": f"{device}_0:1"}
        if self.nic == "mlx5":
            self.environment["UCX_IB_MLX5_DEVX"] = "y"

    def start(self, *command, hosts=None, host=None, options=(), client=None):
        """Starts the command on each of `hosts` simulated hosts, on the one numbered `host`, or else on this machine.

        `options` go to `anyverbs run`. `client` names the program in verdicts, where its command does not.
        """
        options = ["--fabric", self.folder.name, "--nic", self.nic, *options]
        if "efa" not in self.nic:
            options += ["--link", self.link]
        if hosts is not None:
            options += ["--hosts", hosts]
        if host is not None:
            options += ["--host", host]
        options += ["--counters", self.counters_file]
        log = self.folder / f"{len(self.programs)}.log"
        if "ANYVERBS_CHECK" in self.environment:
            options += ["--report", log.with_suffix(".findings")]
        words = [str(word) for word in (self.launcher, "run", *options, "--", *command)]
        self.programs.append(Program(words, self.environment, self.folder, log))
        self.clients[self.programs[-1]] = client or Path(command[2] if command[0] == "stdbuf" else command[0]).name
        return self.programs[-1]

    def run(self, *command, **how):
        return self.start(*command, **how).finish()

    def fault(self, *arguments):
        """Runs `anyverbs fault` on this fabric, as in `fault("set", "port-down host=1")`, and returns its output."""
        words = [str(word) for word in (self.launcher, "fault", "--fabric", self.folder.name, *arguments)]
        self.programs.append(Program(words, self.environment, self.folder, self.folder / f"{len(self.programs)}.log"))
        return self.programs[-1].finish().strip()

    def run_pair(self, server_command, client_command, tcp_port=None):
        """Returns the output of the server and of the client. Without `tcp_port` they meet through rdma_cm."""
        server = self.start(*server_command)
        if tcp_port is None:
            server.wait_until_asleep()
        else:
            server.wait_for_tcp_listener(tcp_port)
        client_output = self.run(*client_command)
        return server.finish(), client_output

    def counters(self):
        """One entry for each process that has closed the device or exited."""
        return read_json_lines(self.counters_file)

    def assert_carried(self, **least):
        """Shows that the traffic crossed our NIC: each named counter, summed over the processes, reached its bound."""
        for name, bound in least.items():
            total = sum(process[name] for process in self.counters())
            assert total >= bound, f"the NIC counted {total} {name}, not at least {bound}: {self.counters()}"

    def findings(self):
        return [finding for program in self.programs for finding in program.findings]

    def assert_no_false_alarm(self):
        alarms = [
            "{program}: error [{kind}]: {message}".format(**error)
            for error in false_errors(self.findings())
            if not any(
                true.covers(error["program"], error["message"]) for true in self.true_errors.get(error["kind"], ())
            )
        ]
        for program, client in self.clients.items():
            alarms += [
                f"{client}: {line}"
                for line in false_explanations(client, program.output)
                if not any(true.covers(client, line) for true in self.true_failures)
            ]
        if alarms:
            pytest.fail("\n".join(alarms), pytrace=False)

    def close(self):
        for program in self.programs:
            program.stop()
            print(f"$ {program.command}\n{program.output[-6000:]}")  # pytest shows this if the test failed.
