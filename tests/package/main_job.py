"""What every kind of installation must do, from outside the checkout and with none of the caller's settings."""

import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

_TIME_LIMIT_S = 60


def _surroundings():
    return {"cwd": "/", "env": {"PATH": os.defpath, "ANYVERBS_FABRIC": f"installed-{os.getpid()}"}, "text": True}


def attempt(*command):
    return subprocess.run(command, capture_output=True, timeout=_TIME_LIMIT_S, check=False, **_surroundings())


def check_perftest(launcher, home):
    """Stock perftest passes, and the only verbs libraries in its server are those below `home`."""
    program = shutil.which("ib_send_lat") or pytest.skip("perftest is not installed")
    # With the connection manager it opens no TCP port.
    command = [*launcher, "run", "--", program, "--rdma_cm", "--CPU-freq", "--size", "8", "--iters", "20"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **_surroundings()) as server:
        try:
            deadline = time.monotonic() + _TIME_LIMIT_S
            while server.poll() is None and time.monotonic() < deadline:
                maps = Path(f"/proc/{server.pid}/maps").read_text()
                if (
                    program in maps
                    and "libibverbs" in maps
                    and (client := attempt(*command, "127.0.0.1")).returncode == 0
                ):
                    break
                time.sleep(0.02)  # The server does not listen yet.
            assert server.wait(_TIME_LIMIT_S) == 0
        finally:
            server.kill()
    assert re.search(r"(?m)^ 8 +20 ", client.stdout)
    libraries = re.findall(r"(?m) (/.*/lib(?:ibverbs|rdmacm|anyverbs)[^/\n]*)$", maps)
    assert {Path(library).is_relative_to(home.resolve()) for library in libraries} == {True}


def check_bench(launcher):
    result = attempt(*launcher, "bench", "write", "--size", "4K", "--time", "1ms", "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["results"][0]["bytes_per_second"] > 0


def check_two_hosts(launcher, root=Path("/")):
    """Stock perftest, with its server on one simulated host and its client on another. `root` has the programs."""
    script = f"""
        tool="{root / "usr/bin/ib_write_bw"} --rdma_cm --CPU-freq --size 4096 --iters 20"
        if [ "$ANYVERBS_HOST" = 0 ]; then exec $tool; fi
        until $tool host0; do {root / "bin/sleep"} 0.05; done
    """
    result = attempt(*launcher, "run", "--hosts", "2", "--require-traffic", "--", root / "bin/sh", "-c", script)
    assert result.returncode == 0, result.stderr
    assert re.search(r"(?m)^host1: +4096 +20 ", result.stdout)
