"""Every test runs on a fabric of its own, through the fixture that users get."""

import faulthandler

import pytest
from harness import Link, connect_pair

import anyverbs


@pytest.fixture(autouse=True)
def _isolated(anyverbs_fabric):
    faulthandler.dump_traceback_later(120, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture
def link():
    return Link()


@pytest.fixture
def connections():
    near, far = connect_pair()
    yield near, far
    for connection in near, far:
        anyverbs.Owner.close(connection)
