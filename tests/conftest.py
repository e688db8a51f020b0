"""Fixtures for the tests that drive the built command: tests/cli and tests/abi."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest


class Command:
    """Calls the command on a fabric of its own, with none of the caller's settings."""

    def __init__(self, path):
        self.path = path
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("ANYVERBS_")}
        self.environment |= {"ANYVERBS_FABRIC": f"pytest-{os.getpid()}", "LC_ALL": "C"}
        for name in ("LD_PRELOAD", "ASAN_OPTIONS"):
            self.environment.pop(name, None)

    def __call__(self, *words, env=None, **popen_arguments):
        return subprocess.run(
            [self.path, *words],
            env=self.environment | (env or {}),
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
            **popen_arguments,
        )

    def output(self, *words, **arguments):
        """The output of a call that must succeed and complain of nothing."""
        result = self(*words, **arguments)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def python(self, script, *options, given=None):
        """Runs a script under `run`. It finds `given` defined, and leaves its answer in `result`."""
        lines = [
            "import json, sys",
            "given = json.load(sys.stdin)",
            textwrap.dedent(script),
            "print(json.dumps(result))",
        ]
        command = [sys.executable, "-c", "\n".join(lines)]
        return json.loads(self.output("run", *options, "--", *command, input=json.dumps(given)))


@pytest.fixture(scope="session")
def build():
    return Path(os.environ.get("ANYVERBS_BUILD", Path(__file__).parents[1] / "build/release")).resolve()


@pytest.fixture(scope="session")
def libraries(build):
    return build / "lib/anyverbs"


@pytest.fixture
def anyverbs(build):
    return Command(build / "bin/anyverbs")
