"""Debian's Gloo, over its ibverbs transport."""

import subprocess

import pytest
from ai import checked_bytes, on_each_card
from ai_verdicts import GLOO_ERRORS


@pytest.fixture(scope="session")
def program(packages, jobs, stage):
    packages.debian("libgloo-dev")
    program = stage / "gloo_job"
    subprocess.run(["g++", "-std=c++20", "-Wall", "-o", program, jobs / "gloo_job.cpp", "-lgloo"], check=True)
    return program


def checked_collectives(hosts, program, count):
    hosts.true_errors |= GLOO_ERRORS
    checked = checked_bytes(hosts.start(program, hosts=count))
    assert len(checked) == count
    assert len(set(checked.values())) == 1
    # At least half of each host's results come from the others.
    hosts.assert_carried(request_bytes=sum(checked.values()) // 2)


@on_each_card
def test_gloo_collectives(hosts, program, nic, link):
    hosts.nic, hosts.link = nic, link
    checked_collectives(hosts, program, 2)


def test_gloo_collectives_on_four_hosts(hosts, program):
    checked_collectives(hosts, program, 4)
