"""Calls that can wait for a peer let other threads run."""

import sys
import threading
import time

import pytest
from harness import EVERYTHING, PATIENCE, Link, connect_pair

import anyverbs as av
from anyverbs import triggered


def lets_others_run(prepare):
    """`prepare` gives the call. Nothing forces a switch, so the other thread counts only if the call lets go."""
    count, stopping = 0, False

    def keep_counting():
        nonlocal count
        while not stopping:
            count += 1
            time.sleep(1e-6)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=keep_counting)
    sys.setswitchinterval(1000)
    thread.start()
    try:
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            call = prepare()
            before = count
            call()
            if count != before:
                return True
        return False
    finally:
        stopping = True
        thread.join()
        sys.setswitchinterval(interval)


def calls_of(owner, name, *arguments, **keywords):
    return lambda: getattr(owner, name)(*arguments, **keywords)


def invalidation(_):
    link = Link()
    window, region = av.MemoryWindow(link.domain), link.register(bytearray(8), av.Access.BIND_WINDOWS)
    link.run(window.bind(region, av.Access.REMOTE_READ))
    return lambda: link.near.post(av.Work.invalidate(window.remote().key))


def finding_the_end(_):
    near, far = connect_pair()
    near.disconnect()
    return lambda: far.is_connected


def triggered_pair():
    return triggered.QueuePair(av.ProtectionDomain(av.Device("mlx5_0")))


CALLS = {
    "close a region": lambda link: link.register(bytearray(8), EVERYTHING).close,
    "drop a region": lambda link: [link.register(bytearray(8))].clear,
    "close a queue pair": lambda link: av.QueuePair(link.domain, link.sent).close,
    "move a queue pair": lambda link: calls_of(av.QueuePair(link.domain, link.sent), "move_to", "error"),
    "modify a queue pair": lambda link: calls_of(av.QueuePair(link.domain, link.sent), "modify", qp_state="error"),
    "close a window": lambda link: av.MemoryWindow(link.domain).close,
    "drop a pool's last buffer": lambda link: [av.MemoryPool(link.domain).allocate(8)].clear,
    "close an endpoint": lambda link: av.Endpoint(av.AddressTable(link.domain, "datagram")).close,
    "close a listener": lambda _: av.listen().close,
    "close a triggered queue pair": lambda _: triggered_pair().close,
    "abort a triggered queue pair": lambda _: triggered_pair().abort,
    "invalidate a key": invalidation,
    "find that a connection has ended": finding_the_end,
}


@pytest.mark.parametrize("name", CALLS)
def test_the_gil_is_released_to(link, name):
    assert lets_others_run(lambda: CALLS[name](link))
