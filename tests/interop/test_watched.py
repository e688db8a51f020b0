"""A correct program is clean under ThreadSanitizer and Valgrind, as it is with a card."""

import subprocess
from pathlib import Path

import pytest

TOOLS = {
    # The sanitizer of GCC 12 and 13 cannot start under the address randomisation of recent kernels.
    "tsan": (["-fsanitize=thread"], ["setarch", "-R"]),
    "valgrind": ([], ["valgrind", "--quiet", "--error-exitcode=9", "--leak-check=full", "--fair-sched=try"]),
}


def under_tool(name, tool, stage):
    """The command that runs a program of this folder under a tool."""
    options, wrapper = TOOLS[tool]
    program, source = stage / f"{name}_{tool}", Path(__file__).with_name(f"{name}.c")
    libraries = ["-pthread", "-lrdmacm", "-libverbs"]
    subprocess.run(["cc", "-O1", "-g", "-Wall", *options, "-o", program, source, *libraries], check=True)
    return [*wrapper, program]


@pytest.fixture(scope="session", params=TOOLS)
def watched(request, stage):
    return under_tool("watched_job", request.param, stage)


def assert_clean(server_host, client_host, watched, address, port):
    server = server_host.start(*watched, "server", address, port)
    server.wait_until(lambda: "listening" in server.output, "listen")
    assert client_host.run(*watched, "client", address, port) == "all is correct\n"
    assert server.finish() == "listening\nall is correct\n"


@pytest.mark.parametrize("nic", ["generic", "mlx5"])
def test_on_one_host(fabric, watched, port, nic):
    fabric.nic = nic
    assert_clean(fabric, fabric, watched, "127.0.0.1", port)


def test_threads_that_meet_what_another_has_just_made(fabric, stage):
    assert fabric.run(*under_tool("first_use", "tsan", stage)) == "all is correct\n"
