import gc
import inspect
import os
import random
import subprocess
import sys
import textwrap
import weakref

import numpy as np
import pytest
from harness import EVERYTHING, PATIENCE, Link, connect_pair, finish, start

import anyverbs as av
from anyverbs import Receive, Work


def watched(link, size=8):
    """A region that alone holds its array, and a weak reference to that."""
    values = np.ones(size, np.uint8)
    return link.register(values), weakref.ref(values)


@pytest.mark.parametrize("close", [False, True])
def test_memory_lives_until_its_work_has_been_polled(link, close):
    region, alive = watched(link)
    link.near.post(Work.send(region.slice()))  # It waits for a receive.
    if close:
        region.close()
    del region
    gc.collect()
    target = link.register(bytearray(8))
    link.far.post(Receive(target))
    assert link.received.next(PATIENCE).check().length == 8
    assert (alive() is not None, target.memory) == (True, b"\1" * 8)
    link.sent.next(PATIENCE).check()
    assert alive() is None


def test_unsignalled_work_ends_with_later_work(link):
    target = link.register(bytearray(8), EVERYTHING)
    regions, alive = zip(*(watched(link) for _ in range(3)), strict=True)
    link.near.post(Work.write(region, target.remote(), signaled=False) for region in regions)
    del regions
    assert all(reference() is not None for reference in alive)
    link.run(Work.write(None, target.remote()))
    assert all(reference() is None for reference in alive)


@pytest.mark.parametrize(
    "end",
    [
        lambda pair: pair.close(),
        lambda pair: pair.move_to("reset"),
        lambda pair: pair.modify(qp_state=av.State.RESET),
        lambda pair: pair.move_to("init"),
    ],
)
def test_discarded_work_is_released(link, end):
    region, alive = watched(link)
    link.far.post(Receive(region))
    del region
    assert alive() is not None
    end(link.far)
    assert alive() is None


def test_a_refused_request_holds_nothing(link):
    region, alive = watched(link)
    with pytest.raises(av.InvalidArgumentError, match="shorter"):
        link.near.post(Work.write(region, av.RemoteBuffer(0, 1, 0)))
    del region
    assert alive() is None


def test_a_cycle_through_posted_work_is_collected():
    link = Link()
    region, alive = watched(link)
    link.far.post(Receive(region.slice(), id=link))
    del link, region
    gc.collect()
    assert alive() is None


def test_an_id_may_close_everything_as_it_is_released(link):
    class Closer:
        def __del__(self):
            link.near.close()
            link.sent.close()

    remote = av.RemoteBuffer(0, 0, 0)
    link.near.post([Work.write(None, remote, id=Closer(), signaled=False), Work.write(None, remote, id="last")])
    assert link.sent.next(PATIENCE).id == "last"
    assert link.near.closed


def test_closing_revokes_remote_access_at_once(link):
    buffer = bytearray(4)
    region = link.register(buffer, EVERYTHING)
    remote = region.remote()
    link.far.post(Receive(region))
    region.close()
    with pytest.raises(av.WorkError, match="REMOTE_ACCESS_ERROR"):
        link.run(Work.write(link.register(b"late"), remote))
    assert buffer == bytes(4)


def everything():
    """One of nearly every kind of owner, with work in flight."""
    link = Link()
    region = link.register(bytearray(64), EVERYTHING | av.Access.BIND_WINDOWS)
    pool, window, shared = av.MemoryPool(link.domain), av.MemoryWindow(link.domain), av.SharedReceiveQueue(link.domain)
    datagrams = av.QueuePair(link.domain, link.sent, transport="ud", shared_receives=shared)
    block, handle = pool.allocate(64), av.AddressHandle(link.domain, datagrams.address)
    shared.post([Receive(block)] * 2)
    datagrams.post(Work.send(to=handle))
    link.near.post([window.bind(region, av.Access.REMOTE_READ), Work.send(region), Work.send(block, signaled=False)])
    channel = av.cm.EventChannel()
    endpoint = av.cm.Id(channel)
    endpoint.bind("127.0.0.1")
    endpoint.create_queue_pair().post(Receive(endpoint.register_for_messages(bytearray(8))))
    near, far = connect_pair()
    near.send(b"unread")
    return [
        *vars(link).values(),
        *(region, pool, window, shared, datagrams, block, handle, av.CompletionChannel(link.device)),
        *(channel, endpoint, endpoint.queue_pair, endpoint.send_completions, near, far, av.listen()),
        av.DeviceMemory(link.device, 64),
    ]


def test_any_order_of_closing_and_dropping_leaves_nothing_behind(anyverbs_fabric):
    def descriptors_after(seed):
        chance, owners = random.Random(seed), everything()
        chance.shuffle(owners)
        while owners:
            if chance.random() < 0.5:
                owners[-1].close()
            if chance.random() < 0.3:
                owners[-1].cycle = owners[-1]
            owners.pop()
            assert all(repr(owner).startswith("<") for owner in owners)
        gc.collect()
        av.join_fabric(f"{anyverbs_fabric}-{seed}")  # It refuses if a queue or an id is left.
        return len(os.listdir("/proc/self/fd"))

    counts = [descriptors_after(seed) for seed in range(25)]
    assert counts[-1] <= counts[0] + 8


def test_every_use_after_close_raises():
    checked = 0
    for owner in everything():
        owner.close()
        owner.close()
        assert (owner.closed, repr(owner)) == (True, f"<{type(owner).__name__} closed>")
        for name in dir(type(owner)):
            member = getattr(type(owner), name)
            if name.startswith("_") or name in ("close", "closed") or inspect.iscoroutinefunction(member):
                continue
            with pytest.raises((av.ClosedError, TypeError)) as refusal:  # The second, if it needs arguments.
                getattr(owner, name)()
            assert refusal.type is av.ClosedError or "argument" in str(refusal.value), name
            checked += refusal.type is av.ClosedError
    assert checked > 90


def test_closed_memory_cannot_be_posted(link):
    region = link.register(bytearray(8))
    part, work = region.slice(), Work.send(region)
    region.close()
    for use in (lambda: link.near.post(work), lambda: Receive(part), lambda: Receive(region)):
        with pytest.raises(av.ClosedError, match="MemoryRegion"):
            use()


def test_the_interpreter_can_exit_in_the_middle_of_everything():
    script = """
        import threading
        link, (near, far) = Link(), connect_pair()
        region = link.register(bytearray(1 << 16), EVERYTHING)
        link.far.post(av.Receive(region, id=link))

        def forever(step):
            threading.Thread(target=lambda: [step() for _ in iter(int, 1)], daemon=True).start()

        forever(lambda: link.run(av.Work.write(region, region.remote())))
        forever(lambda: av.MemoryRegion.allocate(link.domain, 4096).close())
        forever(link.received.next)
        forever(av.listen().accept)
        time.sleep(float(sys.argv[1]))
        print("done")
        """
    processes = [start(script, delay) for delay in (0, 0.002, 0.02)]
    assert [finish(process) for process in processes] == ["done\n"] * 3


def test_a_forked_child_can_drop_what_it_inherited():
    script = """
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        link, (near, far) = Link(), connect_pair()
        near.send(bytes(100_000))
        if os.fork() == 0:
            sys.exit()
        link.deliver()
        print(os.wait()[1], len(far.receive(PATIENCE)))
        """
    assert finish(start(script)) == "0 100000\n"


def test_a_forked_child_can_close_what_other_threads_are_using():
    script = """
        import os, signal, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        from anyverbs import triggered
        link, (near, far) = Link(), connect_pair()
        table, pool = av.AddressTable(link.domain, "datagram"), av.MemoryPool(link.domain)
        endpoint, listener, stream = av.Endpoint(table), av.listen(), triggered.Stream.host()

        def forever(step):
            threading.Thread(target=lambda: [step() for _ in iter(int, 1)], daemon=True).start()

        for wait in far.receive, endpoint.next, listener.accept, link.sent.next:
            forever(wait)
        forever(lambda: link.register(bytearray(8), EVERYTHING).close())
        forever(lambda: (stream.launch(int), stream.synchronize()))
        for _ in range(10):
            if os.fork() == 0:
                signal.alarm(PATIENCE)
                refused = 0
                for wait in far.receive, endpoint.next, listener.accept, link.sent.next, stream.synchronize:
                    try:
                        wait()
                    except av.ClosedError as error:
                        refused += "parent process" in error.cause
                for owner in *vars(link).values(), near, far, table, pool, stream, endpoint, listener:
                    owner.close()
                os._exit(refused != 5)
            assert os.wait()[1] == 0
        print("done", flush=True)
        os._exit(0)
        """
    assert finish(start(script)) == "done\n"


def test_a_stream_does_not_enter_python_while_another_thread_forks():
    # Hooks run last to first, so one that is older than the import runs after the package's own.
    script = """
        import os, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        entered = threading.Event()
        os.register_at_fork(before=lambda: (stream.launch(entered.set), print(entered.wait(0.2), flush=True)))
        from anyverbs import triggered
        stream = triggered.Stream.host()
        if os.fork() == 0:
            os._exit(0)
        os.wait()
        print(entered.wait(30), flush=True)
        os._exit(0)
        """
    process = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("False\nTrue\n", "")
