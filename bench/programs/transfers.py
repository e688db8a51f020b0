"""Moves a KV cache's pages or a state dict between two processes, with anyverbs, Mooncake or NIXL.

Usage: transfers.py free|pinned LIBRARY pages PAGE_BYTES REGION_BYTES
       transfers.py free|pinned LIBRARY tensors SIZE...

Pages are written, and tensors are read. The memory is registered beforehand, and each pass is one call of the library.
"""

import ctypes
import importlib
import math
import mmap
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe
from typing import Any

PASSES = 21
Move = Callable[[], None]


@dataclass
class Side:
    is_active: bool
    pipe: Pipe
    buffers: list[mmap.mmap]
    page_bytes: int  # Zero for tensors.

    def exchange(self, value: Any) -> Any:
        if self.is_active:
            self.pipe.send(value)
            return self.pipe.recv()
        theirs = self.pipe.recv()
        self.pipe.send(value)
        return theirs

    @property
    def addresses(self) -> list[int]:
        return [ctypes.addressof(ctypes.c_char.from_buffer(buffer)) for buffer in self.buffers]

    @property
    def pages(self) -> list[int]:
        """In the order of pages.cpp."""
        count = len(self.buffers[0]) // self.page_bytes
        step = next(step for step in range(count * 618 // 1000, count) if math.gcd(step, count) == 1)
        return [number * step % count for number in range(count)]

    def pieces(self, starts: list[int]) -> list[tuple[int, int]]:
        if self.page_bytes:
            return [(starts[0] + page * self.page_bytes, self.page_bytes) for page in self.pages]
        return list(zip(starts, map(len, self.buffers), strict=True))


def with_anyverbs(side: Side) -> Move:
    av = importlib.import_module("anyverbs")
    with av.listen() as listener:
        port = side.exchange(listener.local_address.port)
        connection = av.connect("", port) if side.is_active else listener.accept()
    access = av.Access.REMOTE_READ | av.Access.REMOTE_WRITE
    tensors = {f"tensor.{number}": buffer for number, buffer in enumerate(side.buffers)}
    ours = connection.register(side.buffers[0] if side.page_bytes else tensors, access)
    theirs = side.exchange(ours.remote())
    if not side.page_bytes:
        return lambda: connection.read(ours, theirs)
    pages = side.pages
    return lambda: connection.write(ours, theirs, pages=pages, page_size=side.page_bytes)


def with_mooncake(side: Side) -> Move:
    def succeed(status: int) -> None:
        if status != 0:
            sys.exit(f"Mooncake returned {status}")

    engine = importlib.import_module("mooncake.engine").TransferEngine()
    succeed(engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", ""))
    succeed(engine.batch_register_memory(side.addresses, [len(buffer) for buffer in side.buffers]))
    peer, starts = side.exchange((f"127.0.0.1:{engine.get_rpc_port()}", side.addresses))
    ours, theirs = ([start for start, _ in side.pieces(own)] for own in (side.addresses, starts))
    sizes = [size for _, size in side.pieces(starts)]
    transfer = engine.batch_transfer_sync_write if side.page_bytes else engine.batch_transfer_sync_read
    return lambda: succeed(transfer(peer, ours, theirs, sizes))


def with_nixl(side: Side) -> Move:
    agent = importlib.import_module("nixl_cu12").nixl_agent(str(side.is_active))
    whole = zip(side.addresses, side.buffers, strict=True)
    agent.register_memory([(start, len(buffer), 0, "") for start, buffer in whole], "DRAM")
    metadata, starts = side.exchange((agent.get_agent_metadata(), side.addresses))
    agent.add_remote_agent(metadata)
    ours, theirs = (
        agent.get_xfer_descs([(*piece, 0) for piece in side.pieces(own)], "DRAM") for own in (side.addresses, starts)
    )
    request = agent.initialize_xfer("WRITE" if side.page_bytes else "READ", ours, theirs, str(not side.is_active))

    def move() -> None:
        state = agent.transfer(request)
        while state == "PROC":
            state = agent.check_xfer_state(request)
        if state != "DONE":
            sys.exit(f"NIXL's transfer ended in {state}")

    return move


def content_of(number: int, size: int) -> bytes:
    return (bytes(range(1, 252))[number % 200 :] * (size // 50 + 1))[:size]


def take_part(is_active: bool, pipe: Pipe, is_pinned: bool, library: str, load: str, sizes: list[int]) -> None:
    if is_pinned:
        os.sched_setaffinity(0, [(min if is_active else max)(os.sched_getaffinity(0))])
    page_bytes = sizes.pop(0) if load == "pages" else 0
    side = Side(is_active, pipe, [mmap.mmap(-1, size, mmap.MAP_PRIVATE) for size in sizes], page_bytes)
    for number, buffer in enumerate(side.buffers if is_active == (load == "pages") else []):
        buffer[:] = content_of(number, len(buffer))
    move = {"anyverbs": with_anyverbs, "mooncake": with_mooncake, "nixl": with_nixl}[library](side)
    side.exchange("ready")
    if is_active:
        seconds = []
        for _ in range(PASSES):
            start = time.perf_counter()
            move()
            seconds.append(time.perf_counter() - start)
        print(f"bytes_per_second {sum(sizes) / statistics.median(seconds):f}", flush=True)
    side.exchange("moved")
    if any(buffer[:] != content_of(number, len(buffer)) for number, buffer in enumerate(side.buffers)):
        sys.exit("some bytes are wrong")
    side.exchange("checked")


def main() -> int | None:
    arguments = sys.argv[1] == "pinned", sys.argv[2], sys.argv[3], [int(word) for word in sys.argv[4:]]
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    passive = context.Process(target=take_part, args=(False, far, *arguments), daemon=True)
    passive.start()
    far.close()
    take_part(True, near, *arguments)
    passive.join()
    return passive.exitcode


if __name__ == "__main__":
    sys.exit(main())
