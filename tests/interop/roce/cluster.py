"""Hosts whose programs reach one another only through `anyverbs run --net`."""

import fnmatch
import os
import re
import shlex
import subprocess

import pytest
from harness import TIME_LIMIT_S, Program

from bench.hosts import INTERFACE
from bench.ports import is_listening

ROCE_PORT = 4791
GID_INDEX = {"ipv4": 1, "ipv6": 2}

slow = pytest.mark.slow


def slow_case(*values):
    return pytest.param(*values, marks=slow)


class Node:
    """A host, and the programs that a test starts on it."""

    def __init__(self, host, fabric):
        self.host = host
        self.fabric = fabric
        self.options = ["--net", INTERFACE]

    def address(self, family="ipv4"):
        return getattr(self.host, family)

    @property
    def launcher(self):
        device = ["--fabric", self.fabric.folder.name, "--nic", self.fabric.nic]
        counting = ["--counters", self.fabric.counters_file, "--explain"]
        return [self.fabric.launcher, "run", *device, *self.options, *counting, "--"]

    def spawn(self, *words):
        """Starts exactly this command, which must enter the host by itself."""
        fabric = self.fabric
        log = fabric.folder / f"{len(fabric.programs)}.log"
        fabric.programs.append(Program([str(word) for word in words], fabric.environment, fabric.folder, log))
        return fabric.programs[-1]

    def start(self, *command):
        return self.spawn(*self.host.as_user, *self.launcher, *command)

    def run(self, *command):
        return self.start(*command).finish()

    def serve(self, *command, tcp_port=None):
        """Returns once the server listens: without `tcp_port`, through rdma_cm."""
        server = self.start(*command)
        if tcp_port is None:
            server.wait_until(self.holds_roce_port, f"open port {ROCE_PORT}")
            server.wait_until_asleep()
        else:
            server.wait_until(lambda: is_listening(tcp_port, self.host.pid), f"listen on port {tcp_port}")
        return server

    def udp_sockets(self):
        return self.host.administer("ss --no-header --numeric --all --udp")

    def holds_roce_port(self):
        return f":{ROCE_PORT} " in self.udp_sockets()

    def wire(self, name):
        """One of the wire's counters, summed over the processes that have ended."""
        counted = [process["wire"] for process in self.fabric.counters()]
        return sum((wire | wire["dropped"])[name] for wire in counted)

    def send_packets_singly(self):
        """Otherwise a burst crosses veth and bridge whole, and is dropped or captured whole."""
        self.host.administer(f"ethtool --offload {INTERFACE} tx-udp-segmentation off")

    def drop_command(self, condition=""):
        """A shell command that makes this host drop arriving RoCE packets, those that meet an nftables condition."""
        rules = (
            "add table inet faults; add chain inet faults arriving { type filter hook input priority 0; };"
            f"add rule inet faults arriving udp dport {ROCE_PORT} {condition} counter drop"
        )
        return self._nft(rules)

    def heal_command(self):
        return self._nft("insert rule inet faults arriving accept")

    def drop(self, condition=""):
        self.host.administer(self.drop_command(condition))

    def lose(self, percent):
        self.drop(f"numgen random mod 100 < {percent}")

    def dropped(self):
        return sum(map(int, re.findall(r"counter packets (\d+)", self.host.administer("nft list ruleset"))))

    def _nft(self, rules):
        return shlex.join(["nsenter", f"--net={self.host.namespace}", "nft", rules])


class Cluster:
    def __init__(self, network, new_fabric, suites):
        self.network = network
        self.new_fabric = new_fabric
        self.suites = suites

    def add_node(self):
        return Node(self.network.add_host(), self.new_fabric())

    def run_suite(self, pair, suite, tests, family="ipv4", time_limit_s=TIME_LIMIT_S, **settings):
        """Runs GoogleTest cases with their two sides on two hosts. All that is counted goes to the first."""
        home = pair[0]
        if {"ANYVERBS_CHECK", "ANYVERBS_CHAOS"} & home.fabric.environment.keys():
            pytest.skip("our own suites misuse the NIC on purpose, and test its default timing")
        settings["hosts"] = " ".join(f"{node.host.namespace} {node.address(family)}" for node in pair)
        settings.setdefault("patience_seconds", os.environ.get("TEST_PATIENCE_SECONDS", 20))
        variables = [f"TEST_{name.upper()}={value}" for name, value in settings.items()]
        program = self.suites / f"{suite}-tests"
        filters = home.fabric.folder / "filters"
        filters.write_text("".join(f"--gtest_filter={name}\n" for name in names_of(program, tests)))
        # A process for each test, with the right to move its children to the other host.
        each = ["xargs", "--arg-file", filters, "--max-args=1", *home.launcher, program, "--gtest_brief=1"]
        run = home.spawn(*home.host.as_administrator, "env", *variables, *each)
        run.wait(time_limit_s)
        if run.process.returncode != 0:
            reports = re.split(r"(?m)^\[=+\] .*", run.output)
            pytest.fail("".join(text for text in reports if "Failure" in text) + reports[-1], pytrace=False)
        assert "[  PASSED  ] 1 test." in run.output
        return run.output


def names_of(program, patterns):
    listing = subprocess.check_output([program, "--gtest_list_tests", f"--gtest_filter={patterns}"], text=True)
    suite, names = "", []
    for indent, word in re.findall(r"(?m)^( *)(\S+)", listing):
        if indent:
            names.append(suite + word)
        else:
            suite = word
    for pattern in patterns.partition("-")[0].split(":"):
        assert fnmatch.filter(names, pattern), f"{program.name} has no test like {pattern}"
    return names


def converse(pair, server_command, client_command, tcp_port=None):
    """Runs a server on the first node and a client on the second. Returns all that they printed."""
    server = pair[0].serve(*server_command, tcp_port=tcp_port)
    output = pair[1].run(*client_command) + server.finish()
    assert pair[0].wire("received") > 0
    assert pair[1].wire("sent") > 0
    assert "invalid data" not in output  # How the ping-pong tools report a failed check, and they still exit with 0.
    return output
