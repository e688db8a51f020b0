import asyncio
import errno
import gc
import random
import subprocess
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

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


def test_any_number_of_tasks_wait_their_turn_on_few_descriptors():
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        near, far = connect_pair()
        messages = [b"%d" % n * (3000 if n % 50 == 0 else 1) for n in range(1000)]

        async def main():
            sends = [asyncio.create_task(near.send_async(message, PATIENCE)) for message in messages[:500]]
            receives = [asyncio.create_task(far.receive_async(PATIENCE)) for _ in messages]
            for message in messages[500:]:  # Latecomers, which must not overtake.
                await asyncio.sleep(0)
                sends.append(asyncio.create_task(near.send_async(message, PATIENCE)))
            await asyncio.gather(*sends)
            print(await asyncio.gather(*receives) == messages)

        asyncio.run(main(), debug=False)
        """
    assert finish(start(script)) == "True\n"


def test_a_task_that_gives_up_leaves_the_others_their_turns(connections):
    near, far = connections

    async def main():
        tasks = [asyncio.create_task(far.receive_async(timeout)) for timeout in (None, None, 0.01, None, None)]
        with pytest.raises(av.TimedOutError):
            await tasks[2]
        near.send(b"one")
        near.send(b"two")
        tasks[0].cancel()
        tasks[3].cancel()
        return await asyncio.wait_for(asyncio.gather(tasks[1], tasks[4]), PATIENCE)

    assert asyncio.run(main()) == [b"one", b"two"]


def test_tasks_wait_for_tickets_in_any_order():
    script = """
        connection = av.connect("", int(sys.argv[1]))
        region = connection.register(bytearray(8), EVERYTHING)
        connection.send(region.remote())
        connection.receive()
        """
    with av.listen() as listener:
        peer = start(script, listener.local_address.port)
        connection = listener.accept(PATIENCE)
    work = av.Work.fetch_add(connection.register(bytearray(8)), connection.receive_remote(PATIENCE), 1)

    async def main():
        order = []

        async def wait_for(ticket):
            await connection.wait_async(ticket, PATIENCE)
            order.append(ticket)

        tickets = [connection.start(work) for _ in range(1000)]
        await asyncio.gather(*map(wait_for, reversed(tickets)))
        return order

    assert sorted(asyncio.run(main())) == list(range(1, 1001))
    connection.send(b"")
    assert finish(peer) == ""


def test_a_flush_does_not_wait_for_later_messages():
    near, far = connect_pair(linger=0, receive_buffer=0)

    async def main():
        near.send(bytes(100_000))
        flush = asyncio.create_task(near.flush_async(PATIENCE))
        await asyncio.sleep(0)
        far.receive(PATIENCE)
        near.send(bytes(100_000))  # It stays here, since the peer makes no more calls.
        await flush
        with pytest.raises(av.TimedOutError):
            near.flush(0)

    asyncio.run(main())


def test_a_linger_that_runs_out_gives_a_warning():
    for close in av.Connection.close, lambda connection: asyncio.run(connection.close_async()):
        near, far = connect_pair(linger=0.01, receive_buffer=0)
        near.send(bytes(100_000))
        with pytest.warns(RuntimeWarning, match="linger of 0.01 s"):
            close(near)
        assert near.closed
        far.close()


def test_the_exit_warns_of_a_linger_that_runs_out():
    with av.listen(receive_buffer=0) as listener:
        script = "c = av.connect('', int(sys.argv[1]), linger=0.01); input(); c.send(bytes(100_000))"
        peer = start(script, listener.local_address.port)
        with listener.accept(PATIENCE):
            assert peer.communicate("\n", PATIENCE)[1].count("linger of 0.01 s") == 1


def test_sizes_may_have_units():
    near, _far = connect_pair(send_buffer="0.25m", receive_buffer="0 MiB", linger=0)
    for _ in range(2):
        near.send(bytes(128 << 10), 0)
    with pytest.raises(av.TimedOutError):
        near.send(bytes(10_000), 0)
    sizes = [av.MemoryRegion.allocate(near.domain, size).size for size in ("100", "100B", "4K", "4kb", "1.5KiB")]
    assert sizes == [100, 100, 4096, 4096, 1536]
    for wrong in "4X", "-1", "", "0.1K":
        with pytest.raises(av.InvalidArgumentError, match=f"send_buffer.*'{wrong}' is not"):
            av.listen(send_buffer=wrong)


def test_the_exit_waits_for_a_connection_that_a_daemon_thread_holds():
    script = """
        import threading
        connection = av.connect("", int(sys.argv[1]), linger=None)
        threading.Thread(target=connection.receive, daemon=True).start()
        connection.send(bytes(1 << 20))
        print(flush=True)
        """
    with av.listen(receive_buffer=0) as listener:
        peer = start(script, listener.local_address.port)
        connection = listener.accept(PATIENCE)
    peer.stdout.readline()
    with pytest.raises(subprocess.TimeoutExpired):
        peer.wait(0.3)
    assert connection.receive(PATIENCE) == bytes(1 << 20)
    assert finish(peer) == ""


def test_the_exit_does_not_wait_for_a_peer_in_the_same_process():
    assert finish(start("near, far = connect_pair(linger=None); near.send(bytes(1 << 20))")) == ""


def test_a_forked_child_is_told_that_the_connection_is_not_its_own():
    script = """
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        near, far = connect_pair(linger=None)
        target = far.register(bytearray(8), EVERYTHING)
        near.start(av.Work.write(near.register(bytes(8)), target.remote()))
        near.send(bytes(100_000))
        if os.fork() == 0:
            try:
                with near:
                    near.receive(0)
            except av.ClosedError as error:
                print("parent process" in error.cause)
            sys.exit()
        print(os.wait()[1], len(far.receive(PATIENCE)))
        """
    assert finish(start(script)) == "True\n0 100000\n"


@pytest.mark.parametrize("timeout", ["1", timedelta(seconds=1)])
def test_a_timeout_of_the_wrong_type_is_named(connections, timeout):
    with pytest.raises(TypeError, match="timeout must be a number of seconds"):
        connections[0].receive(timeout)
