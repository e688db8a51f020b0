import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2]))
from bench.hosts import INTERFACE, Network, NetworkError


@pytest.fixture
def program(build):
    """The command that runs some tests of a suite, or else a scene."""

    def command(tests, suite=None):
        path = build / (f"tests/{suite}/{suite}-tests" if suite else "tests/inspect/show-scenes")
        if suite and not path.exists():
            pytest.skip(f"this build leaves out tests/{suite}")
        return [path, f"--gtest_filter={tests if suite else 'Scene.' + tests}"]

    return command


@pytest.fixture(scope="module")
def hosts():
    try:
        network = Network(9000)
    except NetworkError as error:
        pytest.skip(f"this system lets an ordinary user make no network of namespaces: {error}")
    with network:
        yield network.add_cabled_pair()


@pytest.fixture
def between_hosts(anyverbs, hosts):
    """Runs a scene with its two sides on either end of a wire."""
    command = [anyverbs.path, "run", "--net", INTERFACE]
    anyverbs.path, *entering = hosts[0].as_administrator

    def run(*words, family="ipv4"):
        places = " ".join(f"{host.namespace} {getattr(host, family)}" for host in hosts)
        return anyverbs(*entering, *command, *words, env={"TEST_HOSTS": places})

    return run
