import asyncio
import errno
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import EVERYTHING, PATIENCE, connect_pair, finish, start

import anyverbs as av


def test_messages_of_every_size_come_back_from_another_process():
    with av.listen("localhost") as listener:
        peer = start(
            """
            connection = av.connect("localhost", int(sys.argv[1]))
            while (message := connection.receive()) != b"end":
                connection.send(message)
            connection.send(bytes(1 << 20))  # Never closed: the exit must wait for it.
            """,
            listener.local_address.port,
        )
        connection = listener.accept(PATIENCE)
    chance = random.Random(1)
    for size in (0, 1, 8192, 8193, 3 << 20):
        message = chance.randbytes(size)
        connection.send(message)
        assert connection.receive(PATIENCE) == message
    connection.send(b"end")
    assert connection.receive(PATIENCE) == bytes(1 << 20)
    assert finish(peer) == ""
    with pytest.raises(av.DisconnectedError) as end:
        connection.receive(PATIENCE)
    assert (end.value.errno, connection.is_connected) == (errno.EPIPE, False)


def test_a_killed_peer_ends_the_wait():
    with (
        av.listen() as listener,
        start("c = av.connect('', int(sys.argv[1])); input()", listener.local_address[1]) as peer,
    ):
        connection = listener.accept(PATIENCE)
        peer.kill()
    with pytest.raises(ConnectionError):
        connection.receive(PATIENCE)


def test_nobody_listens():
    with av.listen() as listener:
        port = listener.local_address.port
        with pytest.raises(av.TimedOutError):
            av.connect("", port, 0.01)
    with pytest.raises(ConnectionRefusedError):
        av.connect("", port)
    with pytest.raises(ValueError, match="65536 is not from 0 to 65535"):
        av.listen("", 65536)


def test_a_message_that_does_not_suit_the_call_stays(connections):
    near, far = connections
    assert near.peer_address == far.local_address
    near.send(np.arange(4.0))
    near.send(b"")
    assert far.peek(PATIENCE) == 32
    for wrong in (far.receive_remote, lambda: far.receive_into(bytearray(31))):
        with pytest.raises(av.InvalidArgumentError):
            wrong()
    values = np.zeros(5)
    assert (far.receive_into(values), values.tolist()) == (32, [0, 1, 2, 3, 0])
    assert far.receive_into(values, PATIENCE) == 0


@pytest.mark.parametrize("with_asyncio", [False, True])
def test_one_sided_operations(connections, with_asyncio):
    def call(connection, name, *arguments):
        if with_asyncio:
            return asyncio.run(getattr(connection, name + "_async")(*arguments, timeout=PATIENCE))
        return getattr(connection, name)(*arguments, timeout=PATIENCE)

    near, far = connections
    theirs, ours = np.zeros(2, np.uint64), np.array([5, 6], np.uint64)
    region, local = far.register(theirs, EVERYTHING), near.register(ours)
    call(far, "send", region.remote())
    remote = call(near, "receive_remote")
    call(near, "write", local, remote)
    assert call(near, "fetch_add", remote, -6) == 5
    assert call(near, "compare_swap", remote, -1, 9) == 2**64 - 1
    call(near, "read", local.slice(8), remote)
    assert (theirs.tolist(), ours.tolist()) == ([9, 6], [5, 9])


def test_started_work_keeps_its_memory_until_it_has_finished(connections):
    near, far = connections
    target, source = far.register(bytearray(500), EVERYTHING), np.arange(500).astype(np.uint8)
    alive, expected, region = weakref.ref(source), source.tobytes(), near.register(source)
    tickets = [near.start(av.Work.write(region.slice(n, 1), target.remote(n))) for n in range(500)]
    del source, region
    gc.collect()
    assert alive() is not None
    near.wait(tickets[-1], PATIENCE)
    assert (alive(), target.memory) == (None, expected)


def test_a_failed_operation_ends_the_connection(connections):
    near, far = connections
    target = far.register(bytearray(4))
    with pytest.raises(av.WorkError) as failure:
        near.write(near.register(b"nope"), target.remote(), PATIENCE)
    assert (failure.value.status, near.is_connected) == (av.Status.REMOTE_ACCESS_ERROR, False)


def test_a_send_that_times_out_sends_nothing():
    near, far = connect_pair(linger=0)
    sent = 0
    with pytest.raises(av.TimedOutError):
        for sent in range(10_000):
            near.send(str(sent).encode(), 0)
    assert [int(far.receive(PATIENCE)) for _ in range(sent)] == list(range(sent))
    near.send(b"next", PATIENCE)
    assert far.receive(PATIENCE) == b"next"


MESSAGES = [bytes([n % 256]) * (n * 67) for n in range(300)]


def test_threads_send_and_receive_at_once(connections):
    with ThreadPoolExecutor(4) as threads:
        receivers = [threads.submit(lambda c: [c.receive(PATIENCE) for _ in MESSAGES], c) for c in connections]
        senders = [threads.submit(lambda c: [c.send(m, PATIENCE) for m in MESSAGES], c) for c in connections]
        assert [receiver.result() == MESSAGES for receiver in receivers] == [True, True]
        assert [sender.exception() for sender in senders] == [None, None]


def test_tasks_send_and_receive_at_once_through_cancellations(connections):
    async def insist(call, *arguments):
        while True:
            try:
                async with asyncio.timeout(0):
                    return await call(*arguments)
            except TimeoutError:
                pass

    async def side(connection):
        async def receive():
            return [await insist(connection.receive_async) for _ in MESSAGES]

        async def send():
            for message in MESSAGES:
                await insist(connection.send_async, message)

        async with connection:
            return (await asyncio.gather(receive(), send()))[0] == MESSAGES

    async def main():
        return await asyncio.gather(*map(side, connections))

    assert asyncio.run(main()) == [True, True]
    assert all(connection.closed for connection in connections)


def test_disconnecting_wakes_both_sides(connections):
    with ThreadPoolExecutor(2) as threads:
        waiters = [threads.submit(connection.receive, PATIENCE) for connection in connections]
        connections[0].disconnect()
        assert [type(waiter.exception()) for waiter in waiters] == [av.DisconnectedError] * 2
