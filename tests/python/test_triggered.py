import asyncio
import gc
import mmap
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from harness import EVERYTHING, PATIENCE

import anyverbs as av
from anyverbs import Receive, Work, triggered
from anyverbs.triggered import List, Memory, QueuePair, Stream


class Loop:
    """Two connected queue pairs on one host stream."""

    def __init__(self):
        self.domain = av.ProtectionDomain(av.Device("mlx5_0"))
        self.near, self.far = QueuePair(self.domain, send_depth=4), QueuePair(self.domain)
        self.near.connect(self.far.address)
        self.far.connect(self.near.address)
        self.flags, self.stream = Memory(64), Stream.host()
        self.region = av.MemoryRegion(self.domain, Memory(64).memory, EVERYTHING)


@pytest.fixture
def loop():
    return Loop()


def test_a_send_carries_what_the_function_before_it_made(loop):
    memory, seen = loop.region.memory, []
    loop.far.post(Receive(loop.region.slice(32), id="in"))
    batch = List().send(loop.near, Work.send(loop.region.slice(0, 5), id="out")).wait(loop.near.sends)
    assert len(batch.wait(loop.far.receives)) == 3 + 2 + 2
    loop.stream.submit(List().wait_value(loop.flags, 0, "at-least", 1))
    loop.stream.launch(lambda: memory.__setitem__(slice(0, 5), b"later"))
    loop.stream.submit(batch)
    loop.stream.launch(lambda: seen.append(bytes(memory[32:37])))
    with pytest.raises(av.TimedOutError):
        loop.stream.synchronize(0.02)
    assert loop.far.receives.poll() == []
    loop.flags.store(0, 1)
    asyncio.run(loop.stream.synchronize_async(PATIENCE))
    assert seen == [b"later"]
    assert [done.check().id for done in loop.near.sends.retire()] == ["out"]
    assert loop.far.receives.next(0).length == 5


def test_work_is_kept_until_it_ends_or_is_taken_back(loop):
    def write(into):
        source = np.full(8, 7, np.uint8)
        into.send(loop.near, [Work.write(av.MemoryRegion(loop.domain, source), loop.region.remote())])
        return weakref.ref(source)

    fired, cleared = List(), List()
    kept, dropped = write(fired), write(cleared)
    with pytest.raises(av.InvalidArgumentError, match="order prepared"):
        loop.stream.submit(cleared)
    with pytest.raises(av.ResourceError, match="request 2"):
        fired.send(loop.near, [Work.send()] * 3)
    cleared.clear()
    fired.wait(loop.near.sends).run(PATIENCE)
    gc.collect()
    assert (kept() is None, dropped() is None) == (False, True)
    loop.near.sends.next(0).check()
    assert (kept(), loop.region.memory[:8]) == (None, bytes([7] * 8))


def test_work_behind_a_wait_that_timed_out_can_be_taken_back(loop):
    batch, sources = List(), []
    for step in 1, 2, 3:
        source = np.zeros(8, np.uint8)
        batch.send(loop.near, Work.write(av.MemoryRegion(loop.domain, source), loop.region.remote(), id=step))
        batch.wait_value(loop.flags, 0, "at-least", step)
        sources.append(weakref.ref(source))
    del source
    for step in 0, 1:
        loop.flags.store(0, step)
        with pytest.raises(av.TimedOutError):
            batch.run(0)
    batch.clear()
    gc.collect()
    assert [source() is None for source in sources] == [False, False, True]
    assert [loop.near.sends.next(PATIENCE).check().id for _ in range(2)] == [1, 2]


def test_values_in_memory_of_your_own(loop):
    pages = mmap.mmap(-1, 4096)
    loop.stream.submit(List().copy(Memory.of(pages), 4, b"12345678").fence().write_value(loop.flags, 4, 9))
    loop.stream.synchronize(PATIENCE)
    assert (pages[4:12], loop.flags.load(4), loop.flags.placement) == (b"12345678", 9, triggered.Placement.HOST)


def test_failures_reach_the_caller(loop):
    loop.near.post(Work.read(loop.region.slice(0, 8), av.RemoteBuffer(8, 8, 0x7777)))
    assert loop.near.sends.next(PATIENCE).status is av.Status.REMOTE_ACCESS_ERROR
    loop.stream.launch(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loop.stream.synchronize(PATIENCE)
    with pytest.raises(av.UnsupportedError, match="needs an mlx5 device"):
        QueuePair(av.ProtectionDomain(av.Device("any_0")))
    with pytest.raises(TypeError, match="a Work"):
        List().send(loop.near, [Receive()])
    with pytest.raises(TypeError, match="torch or CuPy"):
        Stream.from_cuda("stream")
    loop.near.close()
    with pytest.raises(av.ClosedError):
        loop.near.sends.poll()


def run_python(code, **variables):
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True, timeout=100
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_a_program_can_end_while_its_stream_is_busy():
    run_python("""if True:
        import time
        from anyverbs.triggered import Stream
        stream = Stream.host()
        for _ in range(1000):
            stream.launch(lambda: time.sleep(0.001))
    """)


def test_streams_are_taken_by_the_handle_that_torch_and_cupy_show():
    stand_ins = Path(os.environ["ANYVERBS_BUILD"], "tests/gpu/stand-ins")
    if not (stand_ins / "libcuda.so.1").exists():
        pytest.skip("the stand-in for the CUDA driver needs a CUDA toolkit")
    code = """if True:
        from types import SimpleNamespace as Fake
        from anyverbs.triggered import List, Memory, Stream
        own, flags = Stream(), Memory(4, "gpu")
        for given in own.raw, Fake(cuda_stream=own.raw), Fake(ptr=own.raw), Fake(__cuda_stream__=lambda: (0, own.raw)):
            stream = Stream.from_cuda(given)
            stream.submit(List().write_value(flags, 0, flags.load(0) + 1))
            own.synchronize(20)
            stream.close()
        print(own.is_cuda, flags.load(0))
    """
    assert run_python(code, LD_LIBRARY_PATH=str(stand_ins)) == "True 4\n"


def test_a_tensor_on_a_gpu_registers_and_moves():
    stand_ins = Path(os.environ["ANYVERBS_BUILD"], "tests/gpu/stand-ins")
    if not (stand_ins / "libcuda.so.1").exists():
        pytest.skip("the stand-in for the CUDA driver needs a CUDA toolkit")
    code = f"""if True:
        import ctypes, sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from harness import EVERYTHING, Link, av
        from test_buffers import OldProducer
        cuda, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
        cuda.cuCtxCreate_v2(ctypes.byref(ctypes.c_void_p()), 0, 0)
        cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(16))
        tensor, link, back = OldProducer(device_type=2), Link(), bytearray(8)
        tensor.tensor.data = address.value
        region = link.register(tensor, EVERYTHING)
        link.run(av.Work.write(link.register(b"on a GPU"), region.remote()))
        link.run(av.Work.read(link.register(back), region.remote()))
        print(back.decode(), region.remote().address - address.value)
    """
    assert run_python(code, LD_LIBRARY_PATH=str(stand_ins)) == "on a GPU 8\n"


def test_a_reset_lets_go_of_its_work_and_connects_again():
    domain = av.ProtectionDomain(av.Device("mlx5_0"))
    pair, inbox = QueuePair(domain), bytearray(2)
    pair.connect(pair.address)
    pair.post(Receive(av.MemoryRegion(domain, inbox)))
    pair.abort()
    pair.reset()
    inbox.extend(b"..")  # That would be refused while it is registered.
    pair.connect(pair.address)
    pair.post(Receive(av.MemoryRegion(domain, inbox), id="new"))
    pair.post(Work.send(av.MemoryRegion(domain, b"anew")))
    assert (pair.receives.next(PATIENCE).id, inbox) == ("new", b"anew")
