import asyncio
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import PATIENCE, Link, connect_pair, finish, start, until_asleep

import anyverbs as av


def listening_id():
    listener = av.cm.Id()
    listener.bind("127.0.0.1")
    listener.listen()
    return listener


def connecting_id():
    caller = av.cm.Id()
    caller.listener = listening_id()
    caller.resolve_address(*caller.listener.local_address)
    caller.resolve_route()
    caller.create_queue_pair()
    with pytest.raises(av.TimedOutError):
        caller.connect(timeout=0)
    return caller


def silent_connection(backlog=0):
    near, near.peer = connect_pair(linger=0, receive_buffer=0)
    if backlog:
        near.send(bytes(backlog))
    return near


# Each makes an object on which the named call would wait for ever.
WAITS = {
    "CompletionQueue.next": lambda: av.CompletionQueue(av.Device()),
    "CompletionQueue.wait": lambda: av.CompletionQueue(av.Device()),
    "CompletionChannel.next_event": lambda: av.CompletionChannel(av.Device()),
    "Device.next_event": av.Device,
    "EventChannel.next_event": av.cm.EventChannel,
    "Id.next_request": listening_id,
    "Id.next_event": av.cm.Id,
    "Id.finish": connecting_id,
    "Listener.accept": av.listen,
    "Connection.receive": silent_connection,
    "Connection.peek": silent_connection,
    "Connection.flush": lambda: silent_connection(backlog=100_000),
}


@pytest.fixture(params=WAITS)
def idle(request):
    """An object, a call that waits on it, and the same for asyncio."""
    owner, name = WAITS[request.param](), request.param.partition(".")[2]
    return owner, getattr(owner, name), getattr(owner, name + "_async")


def test_a_timeout_names_the_call_that_was_made():
    queue = av.CompletionQueue(av.Device())
    for call in (lambda: queue.next(0), lambda: asyncio.run(queue.next_async(0))):
        with pytest.raises(TimeoutError, match=r"CompletionQueue\.next"):
            call()


def test_a_wait_takes_a_timeout(idle):
    _, wait, wait_async = idle
    for call in (wait, lambda timeout: asyncio.run(wait_async(timeout=timeout))):
        for timeout in (0, 0.01):
            before = time.monotonic()
            with pytest.raises(TimeoutError) as failure:
                call(timeout=timeout)
            assert isinstance(failure.value, av.TimedOutError)
            assert time.monotonic() - before >= timeout - 0.002


def test_a_wait_sleeps_without_the_gil_and_answers_ctrl_c(idle):
    def interrupt(sleeper=threading.current_thread()):  # noqa: B008
        until_asleep(f"/proc/self/task/{sleeper.native_id}")
        signal.pthread_kill(sleeper.ident, signal.SIGINT)

    former, thread = signal.signal(signal.SIGINT, signal.default_int_handler), threading.Thread(target=interrupt)
    with pytest.raises(KeyboardInterrupt):
        thread.start()
        idle[1]()
    thread.join()
    signal.signal(signal.SIGINT, former)


def test_closing_wakes_threads_and_tasks(idle):
    owner, wait, wait_async = idle

    async def main():
        waiters = asyncio.gather(asyncio.to_thread(wait), wait_async(), wait_async(), return_exceptions=True)
        await asyncio.sleep(0.01)
        owner.close()
        return await waiters

    assert [type(outcome) for outcome in asyncio.run(main())] == [av.ClosedError] * 3


def test_a_task_neither_spins_nor_leaves_anything_when_cancelled(idle):
    async def main():
        turns, loop = [], asyncio.get_running_loop()
        select = loop._selector.select
        loop._selector.select = lambda timeout: turns.append(timeout) or select(timeout)
        descriptors, readers = len(os.listdir("/proc/self/fd")), len(loop._selector.get_map())
        tasks = [asyncio.create_task(idle[2]()) for _ in range(10)]
        await asyncio.sleep(0.03)
        assert len(turns) < 100
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert all(task.cancelled() for task in tasks)
        assert len(loop._selector.get_map()) == readers
        assert len(os.listdir("/proc/self/fd")) < descriptors + len(tasks)  # The NIC may open a few meanwhile.

    asyncio.run(main())


def test_cancelling_at_any_moment_loses_no_completion(link):
    async def main():
        found = []
        for number in range(40):
            task = asyncio.create_task(link.received.next_async())
            await asyncio.sleep(0)
            link.deliver(number)
            for _ in range(number % 5):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            found.append((link.received.next(PATIENCE) if task.cancelled() else task.result()).id)
        return found

    assert asyncio.run(main()) == list(range(40))


def test_many_waiters_share_a_queue_without_missing_a_wake_up():
    link = Link()
    with ThreadPoolExecutor(4) as threads:
        for _ in range(50):
            waiters = [threads.submit(link.received.next) for _ in range(3)]
            waiters.append(threads.submit(asyncio.run, link.received.next_async()))
            time.sleep(0.001)
            for number in range(4):
                link.deliver(number)
            assert sorted(waiter.result(PATIENCE).id for waiter in waiters) == [0, 1, 2, 3]


def test_a_signal_whose_handler_returns_does_not_end_a_wait():
    process = start(
        """
        import signal
        link = Link()
        signal.signal(signal.SIGUSR1, lambda *_: link.deliver("from the handler"))
        print(flush=True)
        print(link.received.next().id)
        """
    )
    process.stdout.readline()
    until_asleep(f"/proc/{process.pid}")
    process.send_signal(signal.SIGUSR1)
    assert finish(process) == "from the handler\n"
