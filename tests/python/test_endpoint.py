import asyncio
import gc
import pickle
import time
import weakref

import pytest
from harness import PATIENCE, finish, start

import anyverbs as av

SHARED = av.Access.REMOTE_READ | av.Access.REMOTE_WRITE
reliable = pytest.mark.parametrize("device", ["efa_0", "mlx5_0"])


class Pair:
    def __init__(self, device, kind="reliable", **options):
        self.domain = av.ProtectionDomain(av.Device(device))
        self.table = av.AddressTable(self.domain, kind)
        self.near, self.far = av.Endpoint(self.table, **options), av.Endpoint(self.table, **options)
        self.near_peer, self.far_peer = self.table.insert(self.near.address), self.table.insert(self.far.address)

    def register(self, buffer, access=None):
        return av.MemoryRegion(self.domain, buffer, access)


@pytest.mark.parametrize(("device", "kind"), [("efa_0", "reliable"), ("mlx5_0", "reliable"), ("any_0", "datagram")])
def test_a_message_crosses_between_processes(device, kind):
    pair, inbox = Pair(device, kind), bytearray(16)
    assert pair.near.receive(pair.register(inbox), id="inbox")
    script = """
        table = av.AddressTable(av.ProtectionDomain(av.Device(sys.argv[1])), sys.argv[2])
        endpoint = av.Endpoint(table)
        print(bytes(endpoint.address).hex(), flush=True)
        assert endpoint.inject(table.insert(av.EndpointAddress.from_bytes(bytes.fromhex(input()))), b"hi", immediate=7)
        input()
    """
    process = start(script, device, kind)
    sender = pair.table.insert(av.EndpointAddress.from_bytes(bytes.fromhex(process.stdout.readline())))
    print(bytes(pair.near.address).hex(), file=process.stdin, flush=True)
    event = asyncio.run(pair.near.next_async(PATIENCE)).check()
    assert (event.id, event.kind, event.peer, event.immediate) == ("inbox", av.OperationKind.RECEIVE, sender, 7)
    assert inbox[: event.length] == b"hi"
    process.stdin.write("\n")
    finish(process)


@reliable
def test_writes_and_reads(device):
    pair, target, back = Pair(device), bytearray(5), bytearray(5)
    exposed = pair.register(target, SHARED)
    assert pair.near.write(pair.far_peer, pair.register(b"hello"), exposed.remote(), immediate=3, silent=True)
    landed = pair.far.next(PATIENCE)
    assert (landed.kind, landed.immediate, landed.length, target) == (av.OperationKind.REMOTE_WRITE, 3, 5, b"hello")
    assert pair.near.read(pair.far_peer, pair.register(back), exposed.remote(), id=1, more=True)
    pair.near.flush()
    assert (pair.near.next(PATIENCE).check().id, back) == (1, b"hello")
    deadline = time.monotonic() + PATIENCE  # SRD may finish the read first.
    while pair.near.count("write") == (0, 0) and time.monotonic() < deadline:
        assert pair.near.poll() == []
    assert pair.near.count("write") == (1, 0)


@reliable
def test_a_failure_names_its_peer_and_the_endpoint_goes_on(device):
    pair = Pair(device, rnr_retries=0)
    assert pair.near.send(pair.far_peer, id="early", silent=True)
    with pytest.raises(av.WorkError, match="no receive posted") as caught:
        pair.near.next(PATIENCE).check()
    assert (caught.value.id, caught.value.status) == ("early", av.Status.RNR_RETRIES_EXCEEDED)
    assert str(pair.far.address) in str(caught.value)
    assert pair.far.receive()
    assert pair.near.send(pair.far_peer, [pair.register(b"a").slice(0, 0)])
    assert pair.near.next(PATIENCE).ok


def test_memory_lasts_until_its_operation_ends_or_the_endpoint_closes():
    class Tracked(bytearray):
        pass

    pair = Pair("efa_0", receive_depth=2)
    buffers = [Tracked(8), Tracked(8), Tracked(8)]
    alive = [weakref.ref(buffer) for buffer in buffers]
    assert [pair.far.receive(pair.register(buffer)) for buffer in buffers] == [True, True, False]

    def count_alive():
        gc.collect()
        return sum(reference() is not None for reference in alive)

    del buffers
    assert count_alive() == 2
    assert pair.near.inject(pair.far_peer, b"x")
    pair.far.next(PATIENCE).check()
    assert count_alive() == 1
    pair.far.close()
    assert count_alive() == 0


def test_addresses_and_tables():
    pair = Pair("mlx5_0")
    address = pair.far.address
    assert pickle.loads(pickle.dumps(address)) == av.EndpointAddress.from_bytes(bytes(address)) == pair.table[1]
    assert str(address).startswith("dc://")
    pair.table.remove(0)
    assert (len(pair.table), pair.near.limits.max_inline) == (1, 32)


def test_mistakes_are_explained():
    pair = Pair("any_0", "datagram")
    region = pair.register(bytes(8))
    for kind, words, call in [
        (av.UnsupportedError, "needs SRD", lambda: av.AddressTable(pair.domain)),
        (av.UnsupportedError, "no writes", lambda: pair.near.write(0, region, region.remote())),
        (av.InvalidArgumentError, "33 bytes", lambda: pair.near.inject(0, bytes(33))),
        (av.InvalidArgumentError, "no peer 9", lambda: pair.near.send(9, region)),
        (av.InvalidArgumentError, "32 bytes, not 3", lambda: av.EndpointAddress.from_bytes(b"abc")),
        (av.UnusableBufferError, "read-only", lambda: pair.near.receive(region)),
        (TypeError, "inject", lambda: pair.near.send(0, b"unregistered")),
        (av.TimedOutError, "Endpoint.next", lambda: pair.near.next(0.001)),
    ]:
        with pytest.raises(kind, match=words):
            call()
    pair.near.close()
    with pytest.raises(av.ClosedError):
        pair.near.poll()
