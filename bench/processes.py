"""Starting pinned programs, with a time limit, and ending them whatever happens."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence

from bench.ports import is_listening

TIME_LIMIT_S = 120

Command = Sequence[object]


class RunError(Exception):
    """A program failed, hung or printed no result."""


class Program:
    def __init__(self, command: Command, cpu: int | None) -> None:
        pinning = [] if cpu is None else ["taskset", "-c", cpu]
        self._words = [str(word) for word in (*pinning, *command)]
        try:
            self._process = subprocess.Popen(
                self._words,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
            )
        except OSError as error:
            raise RunError(f"cannot start {self._words[0]}: {error.strerror}") from error

    def output(self, time_limit_s: int = TIME_LIMIT_S) -> str:
        """Waits for a successful end."""
        try:
            text = self._process.communicate(timeout=time_limit_s)[0]
        except subprocess.TimeoutExpired:
            raise self._error(f"did not end in {time_limit_s} s") from None
        if self._process.returncode != 0:
            raise self._error(f"ended with status {self._process.returncode}:\n{text}")
        return text

    def await_listening(self, port: int) -> None:
        deadline = time.monotonic() + TIME_LIMIT_S
        while not is_listening(port, self._process.pid):
            if self._process.poll() is not None:
                raise self._error(f"ended before it listened:\n{self.output()}")
            if time.monotonic() > deadline:
                raise self._error(f"did not listen in {TIME_LIMIT_S} s")
            time.sleep(0.002)

    def stop(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()

    def _error(self, what: str) -> RunError:
        return RunError(f"`{shlex.join(self._words)}` {what}")


@contextlib.contextmanager
def started(command: Command, cpu: int | None = None) -> Iterator[Program]:
    program = Program(command, cpu)
    try:
        yield program
    finally:
        program.stop()


def run(command: Command, cpu: int | None = None, time_limit_s: int = TIME_LIMIT_S) -> str:
    with started(command, cpu) as program:
        return program.output(time_limit_s)


def run_pair(server: Command, client: Command, port: int, cpus: tuple[int, int]) -> str:
    """Returns what the client printed. The client gets the first CPU."""
    with started(server, cpus[1]) as listener:
        listener.await_listening(port)
        text = run(client, cpus[0])
        listener.output()
        return text
