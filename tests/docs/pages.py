"""Finds the code on a page of the manual, and runs it as a reader would.

The blocks of a page run in order, in one empty folder and on one fabric:

- Each `sh` block runs with `bash -e`. What it starts in the background lives until the page ends.
- The `python` blocks are one script, which runs where the last of them stands. It must write nothing to stderr, and
  `print(x)  # text` states a line of its output. pytest then runs its `test_` functions, if it has any.
- A `cpp` block that has `int main` is compiled and run.

A comment on a line of its own above a block changes that:

- `<!-- not run: REASON -->` leaves the block out.
- `<!-- file: NAME -->` saves the block for later commands, and does not run it.
- `<!-- env: NAME=value -->` sets a variable for the whole page.
"""

import contextlib
import dataclasses
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

PATIENCE = 60
FENCE = re.compile(
    r"(?P<comments>(?:^ *<!--.*-->\s*\n)*)^(?P<indent> *)(?P<fence>`{3,})(?P<language>\w*).*\n"
    r"(?P<code>(?:.*\n)*?)(?P=indent)(?P=fence)$",
    re.MULTILINE,
)


@dataclasses.dataclass
class Block:
    line: int
    language: str
    code: str
    file: str | None = None


def read(text):
    """A page's variables, and the blocks that are to be run or saved."""
    variables, blocks = {}, []
    for match in FENCE.finditer(text):
        notes = re.findall(r"<!-- (not run|file|env): (\S.*?) -->", match["comments"])
        variables.update(value.split("=", 1) for kind, value in notes if kind == "env")
        code = re.sub(f"(?m)^{match['indent']}", "", match["code"])
        block = Block(text.count("\n", 0, match.start("fence")) + 1, match["language"], code, dict(notes).get("file"))
        is_program = block.language in ("sh", "python") or (block.language == "cpp" and "int main" in code)
        if "not run" not in dict(notes) and (is_program or block.file):
            blocks.append(block)
    return variables, blocks


def script_of(blocks):
    """Every statement keeps the number of its line, so that a traceback points into the page."""
    script = ""
    for block in blocks:
        script += "\n" * (block.line - script.count("\n")) + block.code
    return script


@contextlib.contextmanager
def own_network():
    """Gives the words that run a command in a network of its own, so that a page may use a well-known port.

    There are none where the machine forbids user namespaces.
    """
    command = ["unshare", "--map-current-user", "--keep-caps", "--net", "sh", "-c", "ip link set lo up && echo && cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as holder:
        ready = holder.stdout.readline()
        yield ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"] if ready else []


def kill_all_with(variable):
    """A launcher's children may leave its process group, but they keep their environment."""
    while True:
        found = False
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if variable.encode() in (process / "environ").read_bytes().split(b"\0"):
                    os.kill(int(process.name), signal.SIGKILL)
                    found = True
        if not found:
            return
        time.sleep(0.01)


class Reader:
    """Someone who has installed anyverbs in `prefix`, and follows one page."""

    def __init__(self, name, prefix, folder, network):
        self.name, self.prefix, self.folder, self.network = name, prefix, folder, network
        self.home = folder / "home"
        self.home.mkdir()
        self.token = secrets.token_hex(6)
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("ANYVERBS_")}
        self.environment |= {
            "ANYVERBS_FABRIC": f"docs-{self.token}",
            "DOCS_READER": self.token,
            "HOME": str(self.home),
            "PATH": f"{prefix}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig",
            "CMAKE_PREFIX_PATH": str(prefix),
            "PYTEST_PLUGINS": "anyverbs.pytest_plugin",  # A wheel names it as an entry point.
        }

    def run(self, block, *command):
        """The output and the complaints of a command that must succeed."""
        # Files, since a process in the background would hold a pipe open.
        paths = [self.folder / f"{block.line}.{name}" for name in ("out", "err")]
        with paths[0].open("w") as out, paths[1].open("w") as err:
            options = {"cwd": self.home, "env": self.environment, "stdin": subprocess.DEVNULL, "timeout": PATIENCE}
            try:
                done = subprocess.run(
                    [*self.network, *command], stdout=out, stderr=err, start_new_session=True, **options
                )
                fault = done.returncode and f"ended with status {done.returncode}"
            except subprocess.TimeoutExpired:
                fault = f"did not end within {PATIENCE} s"
        output, errors = (path.read_text(errors="replace") for path in paths)
        if fault:
            message = f"{self.name}:{block.line}: {fault}\n{block.code}\n{output[-2000:]}\n{errors[-4000:]}"
            pytest.fail(message, pytrace=False)
        return output, errors

    def run_python(self, blocks):
        code, path = script_of(blocks), self.folder / "page.py"
        path.write_text(code)
        output, errors = self.run(blocks[-1], sys.executable, path)
        stated = re.findall(r"print\(.*\)  +# (.*)", code)
        if errors or output.splitlines() != stated:
            pytest.fail(f"{self.name}: states {stated}, but prints {output.splitlines()}\n{errors}", pytrace=False)
        if re.search(r"(?m)^def test_", code):
            self.run(blocks[-1], sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", path)

    def run_cpp(self, block):
        source, program = self.folder / "page.cpp", self.folder / "page"
        source.write_text(script_of([block]))
        build = 'c++ -std=c++20 -Wall -Werror "$0" -o "$1" $(pkg-config --cflags --libs anyverbs) -Wl,-rpath,"$2"'
        self.run(block, "sh", "-c", build, source, program, self.prefix / "lib")
        self.run(block, program)

    def follow(self, text):
        variables, blocks = read(text)
        self.environment |= variables
        python = [block for block in blocks if block.language == "python" and not block.file]
        try:
            for block in blocks:
                if block.file:
                    (self.home / block.file).write_text(block.code)
                elif block.language == "sh":
                    self.run(block, "bash", "-e", "-c", block.code)
                elif block.language == "cpp":
                    self.run_cpp(block)
                elif block is python[-1]:
                    self.run_python(python)
        finally:
            kill_all_with(f"DOCS_READER={self.token}")
