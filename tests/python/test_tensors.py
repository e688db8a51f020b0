"""Batches, tensors and rails."""

import array
import asyncio
import errno
import gc
import mmap
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import PATIENCE, connect_pair, finish, start

import anyverbs as av

BOTH_WAYS = av.Access.REMOTE_READ | av.Access.REMOTE_WRITE


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__ = values.__dlpack__


@pytest.fixture(params=[None, "mlx5_0,any_0", "efa_0"])
def pair(request):
    near, far = connect_pair(devices=request.param, linger=0)
    yield near, far
    near.close()
    far.close()


def make_model(fill):
    return {
        "embedding": np.full((300, 1000), fill, np.float32),
        "convolution": (np.arange(120).reshape(2, 4, 5, 3) * fill).astype(np.float16).transpose(0, 3, 1, 2),
        "steps": np.array(fill),
        "empty": np.zeros((0, 8)),
        "mask \N{GREEK SMALL LETTER ALPHA}": np.full(3, fill, bool),
    }


def assert_equal(ours, theirs):
    assert {name: values.tolist() for name, values in ours.items()} == {n: v.tolist() for n, v in theirs.items()}


def test_a_state_dict_is_pulled_and_pushed_in_place(pair):
    near, far = pair
    trained, copy = make_model(3), make_model(0)
    weights = far.register(trained, BOTH_WAYS)
    far.send(weights.remote())
    remote = near.receive_remote_tensors(PATIENCE)
    assert list(remote) == list(trained)
    described = remote["convolution"]
    assert (described.dtype, described.shape, described.strides) == ("float16", (2, 3, 4, 5), (60, 1, 15, 3))
    assert pickle.loads(pickle.dumps(remote)) == remote
    near.read(copy, remote, PATIENCE)
    assert_equal(copy, trained)

    near.write(near.register(make_model(5)), remote, PATIENCE, names=["steps"], notify=b"pushed")
    assert (far.receive(PATIENCE), trained["steps"], trained["embedding"][0, 0]) == (b"pushed", 5, 3)


def test_types_have_one_name_however_they_come(connections):
    values = np.zeros(2, np.int64)
    kinds = {"a": values, "b": OnlyDLPack(values), "c": array.array("q", [1, 2]), "d": memoryview(values), "e": b"x"}
    described = connections[0].register(kinds).remote()
    assert [tensor.dtype for tensor in described.values()] == ["int64"] * 4 + ["uint8"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"steps": np.array(1.0)}, '"steps" has the type "float64" here, and "int64" at the peer'),
        ({"embedding": np.zeros((1000, 300), np.float32)}, r'"embedding" has the shape \[1000, 300\] here'),
        ({"convolution": np.zeros((2, 3, 4, 5), np.float16)}, '"convolution" has the strides'),
        ({"extra": np.zeros(1)}, 'no tensor "extra" at the peer'),
        ({"steps": np.zeros(8)[::2]}, "tensor 'steps': this ndarray is strided"),
        ({"steps": np.broadcast_to(1, ())}, 'tensor "steps" is read-only here'),
        ({"steps": None}, "tensor 'steps': .* not NoneType"),
    ],
)
def test_a_mismatch_names_the_tensor_and_moves_nothing(connections, change, words):
    near, far = connections
    weights, copy = far.register(make_model(3), av.Access.REMOTE_READ), make_model(0) | change
    with pytest.raises((av.InvalidArgumentError, av.UnusableBufferError, TypeError), match=words):
        near.read(copy, weights.remote(), PATIENCE)
    with pytest.raises(av.InvalidArgumentError, match='"embedding" without the access remote_write'):
        near.write(make_model(0), weights.remote())
    assert (copy["embedding"].any(), near.is_connected) == (False, True)


def test_pages_of_tensors_and_of_regions(pair):
    near, far = pair
    ours = {layer: np.arange(80, dtype=np.int16).reshape(10, 8) + 100 * n for n, layer in enumerate("kv")}
    theirs = {layer: np.zeros((4, 8), np.int16) for layer in "kv"}
    cache = far.register(theirs, BOTH_WAYS)
    near.start_write(ours, cache.remote(), pages=np.array([9, 2]), remote_pages=range(1, 3), notify=b"done").wait()
    assert far.receive(PATIENCE) == b"done"
    assert theirs["v"][:, 0].tolist() == [0, 172, 116, 0]

    into = np.zeros((3, 8), np.int16)
    near.read(near.register(into), cache.remote()["k"].memory, PATIENCE, pages=[2], page_size="16B")
    assert into[:, 0].tolist() == [0, 0, 16]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pages": [4], "page_size": 16}, "no page 4 here: it holds 4 pages"),
        ({"pages": [-1], "page_size": 16}, "pages.*-1, but pages are numbered from 0"),
        ({"pages": [True, False], "page_size": 16}, "mask"),
        ({"pages": [0]}, "page_size"),
        ({"remote_pages": [0]}, "without pages"),
        ({"names": ["a"]}, "source has none"),
        ({"notify": "text"}, "notify must be bytes"),
        ({"page": 1}, "no option page"),
    ],
)
def test_options_that_do_not_fit_are_named(connections, options, words):
    near, far = connections
    with pytest.raises((av.InvalidArgumentError, TypeError), match=words):
        near.write(near.register(bytes(64)), far.register(bytearray(64), BOTH_WAYS).remote(), **options)


def test_a_batch_goes_on_by_itself_and_keeps_its_memory(pair):
    near, far = pair
    source, target = np.ones(3000, np.uint8), far.register(bytearray(6000), BOTH_WAYS)
    alive, region, remote = weakref.ref(source), near.register(source), target.remote()
    transfer = near.start_write([(region[n : n + 1], remote[2 * n :]) for n in range(3000)])
    del source, region
    gc.collect()
    deadline = time.monotonic() + PATIENCE
    while sum(target.memory) != 3000:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    assert alive() is not None

    async def main():
        await transfer

    asyncio.run(main())
    assert (transfer, transfer.done, alive()) == (1, True, None)


def test_an_error_has_the_cause_and_the_id(connections):
    near, far = connections
    target, source, request = far.register(bytearray(8), BOTH_WAYS), near.register(bytes(8)), object()
    beyond = av.RemoteBuffer(target.remote().address + 3, 8, target.remote().key)
    near.start_write([(source, target.remote()), (source, beyond)], id=request)
    for _ in range(2):
        with pytest.raises(av.WorkError, match=r"piece 1: .*overrun it by 3 bytes") as failure:
            near.flush(PATIENCE)
        assert failure.value.id is request
    with pytest.raises(av.DisconnectedError, match="overrun it by 3 bytes"):
        far.receive(PATIENCE)


def test_an_endpoint_has_the_cause_too():
    domain = av.ProtectionDomain(av.Device("efa_0"))
    table, region = av.AddressTable(domain), av.MemoryRegion(domain, bytearray(8))
    with av.Endpoint(table) as endpoint:
        endpoint.write(table.insert(endpoint.address), region, region.remote(), id="mine")
        with pytest.raises(av.WorkError, match=r"for id 'mine'.*lacks IBV_ACCESS_REMOTE_WRITE"):
            endpoint.next(PATIENCE).check()


def test_regions_are_sequences_of_bytes(connections):
    region = connections[0].register(bytearray(b"0123456789"))
    assert (len(region), bytes(region), bytes(region[2:-1][:3]), len(region[8:20])) == (10, b"0123456789", b"234", 2)
    assert region.remote()[2:5] == region.remote(2, 3)
    view = np.asarray(region[4:])
    for index, kind in (slice(0, 8, 2), ValueError), (3, TypeError):
        with pytest.raises(kind):
            region[index]
    empty = connections[0].register(b"")
    assert (bool(empty), len(empty), bytes(empty)) == (True, 0, b"")
    region.close()
    assert view.tobytes() == b"456789"
    with pytest.raises(av.ClosedError):
        memoryview(region)


@pytest.mark.parametrize("view", [np.frombuffer, lambda region: np.ndarray(512, buffer=region[:])])
def test_an_array_of_a_region_outlasts_its_closing(connections, view):
    pool = av.MemoryPool(connections[0].domain)
    with pool.allocate(4096) as block, av.MemoryRegion.allocate(connections[0].domain, 4096) as region:
        arrays = view(block), view(region)
    del block, region
    other = np.frombuffer(pool.allocate(4096))
    other[:] = 1
    for values in arrays:
        values[:] = 7
    assert set(other) == {1}


def test_transfers_of_different_connections_are_told_apart():
    pairs = [connect_pair() for _ in range(3)]
    targets = [far.register(bytearray(8), BOTH_WAYS) for _, far in pairs]
    source = pairs[0][0].register(b"12345678")

    async def main():
        with av.Fault("delay=200ms op=write nth=3"):
            transfers = [near.start_write(source, to.remote()) for (near, _), to in zip(pairs, targets, strict=True)]
            await asyncio.gather(*transfers)
            assert [transfer.done for transfer in transfers] == [True] * 3
        return transfers

    transfers = asyncio.run(main())
    assert (len(set(transfers)), transfers[0]) == (3, 1)
    with pytest.raises(av.InvalidArgumentError, match="another connection's"):
        pairs[0][0].wait(transfers[1])
    pairs[0][0].close()
    assert transfers[0].done


def test_a_notification_keeps_its_place_among_the_sends_of_tasks(connections):
    near, far = connections
    expected = [bytes([n]) for n in range(40)]

    async def main():
        sends = asyncio.gather(*map(near.send_async, expected), near.write_async([], notify=b"last"))
        await asyncio.sleep(0)
        received = [await far.receive_async(PATIENCE) for _ in range(41)]
        await sends
        return received

    assert asyncio.run(main()) == [*expected, b"last"]


@pytest.mark.parametrize("size", [0, 8, 1 << 20])
def test_notifications_and_regions_wait_for_room_as_sends_do(size):
    near, far = connect_pair(receive_buffer="1M", linger=0)
    region = near.register(bytes(8))
    count = 0
    while (count := count + 1) < 100:
        last = near.start_write([], notify=bytes(size)) if size else near.start(av.Work.send(region))
        try:
            last.wait(0.2)
        except TimeoutError:
            break
    assert count <= 33
    assert [len(far.receive(PATIENCE)) for _ in range(count)] == [size or 8] * count
    last.wait(PATIENCE)


def test_both_sides_send_a_region_behind_a_full_window(pair):
    def send(connection):
        for _ in range(32):
            connection.send(b"short", PATIENCE)
        full.wait()
        connection.send(connection.register(bytes(100_000)), PATIENCE)
        return [len(connection.receive(PATIENCE)) for _ in range(33)]

    full = threading.Barrier(2)
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(send, pair)) == [[5] * 32 + [100_000]] * 2


def test_closing_stops_a_transfer_that_another_thread_waits_for():
    near, far = connect_pair(linger=0)
    source, values = far.register(np.ones(1 << 24, np.uint8), BOTH_WAYS), np.zeros(1 << 24, np.uint8)
    transfer = near.start_read([(near.register(values), source.remote())] * 10_000)
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(transfer.wait)
        time.sleep(0.01)
        near.close()
        values[:: 1 << 16] = 0
        assert isinstance(waiter.exception(PATIENCE), av.ClosedError)
    assert not values[:: 1 << 16].any()


def test_a_slice_may_exceed_one_request(connections):
    near, _ = connections
    region = near.register(mmap.mmap(-1, 5 << 30, mmap.MAP_PRIVATE | 0x4000), av.Access.ON_DEMAND)  # MAP_NORESERVE
    assert len(region[1:]) == (5 << 30) - 1
    with pytest.raises(av.InvalidArgumentError, match="of one request"):
        av.Work.send(region[1:])


def test_a_region_is_sent_without_a_copy_and_a_connection_is_iterated(pair):
    near, far = pair
    values = np.arange(1 << 18, dtype=np.int32)
    region = near.register(values, av.Access.NONE)

    async def send():
        await asyncio.gather(near.send_async(region), near.send_async(b"next"), near.send_async(region[4:8]))
        await near.flush_async()
        near.disconnect()

    async def receive():
        return [message async for message in far]

    async def main():
        return await asyncio.gather(receive(), send())

    assert asyncio.run(main())[0] == [values.tobytes(), b"next", values[1:2].tobytes()]
    assert list(far) == []


def test_iterating_raises_if_the_peer_dies():
    with av.listen() as listener:
        peer = start("c = av.connect('', int(sys.argv[1])); input()", listener.local_address.port)
        connection = listener.accept(PATIENCE)
    with peer, pytest.raises(av.DisconnectedError) as end:
        peer.kill()
        list(connection)
    assert end.value.errno == errno.ECONNRESET


def test_devices_are_named_as_people_would():
    for devices in "mlx5_0, any_0", ("mlx5_0", av.Device("any_0")), [av.devices()[1], "any_0"]:
        near, far = connect_pair(devices=devices)
        assert near.devices == far.devices == ["mlx5_0", "any_0"]
    for options, words in ({"devices": []}, "empty"), ({"peer_timeout": 0}, "at least 0.1 s"):
        with pytest.raises(av.InvalidArgumentError, match=words):
            av.listen(**options)


def test_strangers_do_not_disturb_a_listener_on_efa():
    script = """
        import socket
        av.use("efa")
        with av.listen() as listener:
            assert listener.local_address.host == "127.0.0.1"
            silent, rude = (socket.create_connection(listener.local_address) for _ in range(2))
            rude.send(b"GET / HTTP/1.0")

            async def both():
                return await asyncio.gather(av.connect_async(*listener.local_address), listener.accept_async())

            near, far = asyncio.run(both())
            silent.close(), rude.close()
            port = listener.local_address.port
        near.send(b"hello")
        print(far.receive(), far.devices)
        try:
            av.connect("", port)
        except av.RefusedError as error:
            print("nobody listens" in error.cause)
        """
    assert finish(start(script)) == "b'hello' ['efa_0']\nTrue\n"


def test_the_package_can_be_imported_again():
    script = """
        import importlib
        for name in [name for name in sys.modules if name.startswith("anyverbs")]:
            del sys.modules[name]
        again = importlib.import_module("anyverbs")
        print(again.Error is av.Error, len(importlib.reload(again).devices()) > 0)
        """
    assert finish(start(script)) == "True True\n"
