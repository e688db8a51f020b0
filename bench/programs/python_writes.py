"""RDMA writes from Python to a passive process, through anyverbs, pyverbs or rdma4py.

Each library builds its requests once, where it has any, and checks the status of every completion.
"""

import argparse
import mmap
import multiprocessing
import os
import time
from collections.abc import Callable
from ctypes import addressof, c_char
from importlib import import_module
from itertools import repeat
from multiprocessing.connection import Connection
from typing import Any, Protocol

PORT = 1
BATCH = 64
Loop = Callable[[int], None]


class Library(Protocol):
    """One end of an RC connection, over the given memory."""

    def card(self) -> Any:
        """What the peer needs in order to connect and write."""

    def connect(self, card: Any) -> None: ...

    def single(self, size: int) -> Loop:
        """A loop that posts one write, and polls until it completes."""

    def batch(self, size: int) -> Loop:
        """A loop that posts BATCH writes in one call, only the last signalled, and polls until that completes."""


def address_of(memory: mmap.mmap) -> int:
    return addressof(c_char.from_buffer(memory))


class Anyverbs:
    def __init__(self, memory: mmap.mmap) -> None:
        av = self.av = import_module("anyverbs")
        device = av.Device()
        domain = av.ProtectionDomain(device)
        self.cq = av.CompletionQueue(device, BATCH)
        self.mr = av.MemoryRegion(domain, memory, av.Access.REMOTE_WRITE)
        self.qp = av.QueuePair(domain, self.cq, send_depth=BATCH)

    def card(self) -> Any:
        return self.qp.address, self.mr.remote()

    def connect(self, card: Any) -> None:
        peer, self.remote = card
        self.qp.connect(peer)

    def _request(self, size: int, signaled: bool) -> Any:
        return self.av.Work.write(self.mr.slice(0, size), self.remote, signaled=signaled)

    def _loop(self, work: Any) -> Loop:
        def loop(turns: int, post: Any = self.qp.post, poll: Any = self.cq.poll, work: Any = work) -> None:
            for _ in repeat(None, turns):
                post(work)
                while not (done := poll()):
                    pass
                if not done[0].ok:
                    raise RuntimeError(done[0])

        return loop

    def single(self, size: int) -> Loop:
        return self._loop(self._request(size, True))

    def batch(self, size: int) -> Loop:
        return self._loop([self._request(size, signaled) for signaled in [False] * (BATCH - 1) + [True]])


class Pyverbs:
    def __init__(self, memory: mmap.mmap) -> None:
        self.enums, self.wr, self.qps = (import_module(f"pyverbs.{name}") for name in ("enums", "wr", "qp"))
        devices = import_module("pyverbs.device")
        self.context = devices.Context(name=devices.get_device_list()[0].name.decode())
        self.access = self.enums.IBV_ACCESS_LOCAL_WRITE | self.enums.IBV_ACCESS_REMOTE_WRITE
        self.pd = import_module("pyverbs.pd").PD(self.context)
        self.cq = import_module("pyverbs.cq").CQ(self.context, BATCH)
        self.mr = import_module("pyverbs.mr").MR(self.pd, len(memory), self.access, address=address_of(memory))
        cap = self.qps.QPCap(max_send_wr=BATCH)
        wanted = self.qps.QPInitAttr(self.enums.IBV_QPT_RC, scq=self.cq, rcq=self.cq, cap=cap, sq_sig_all=0)
        self.qp = self.qps.QP(self.pd, wanted)

    def card(self) -> Any:
        return self.context.query_port(PORT).lid, self.qp.qp_num, self.mr.buf, self.mr.rkey

    def connect(self, card: Any) -> None:
        attr = self.qps.QPAttr(port_num=PORT)
        lid, attr.dest_qp_num, self.remote_address, self.rkey = card
        attr.ah_attr = import_module("pyverbs.addr").AHAttr(dlid=lid, port_num=PORT)
        attr.qp_access_flags, attr.path_mtu = self.access, self.enums.IBV_MTU_4096
        attr.timeout, attr.retry_cnt = 14, 7
        self.qp.to_rts(attr)

    def _loop(self, size: int, count: int) -> Loop:
        entry = self.wr.SGE(self.mr.buf, size, self.mr.lkey)
        self.chain: list[Any] = [None]
        for flags in [self.enums.IBV_SEND_SIGNALED] + [0] * (count - 1):
            opcode = self.enums.IBV_WR_RDMA_WRITE
            request = self.wr.SendWR(opcode=opcode, num_sge=1, sg=[entry], send_flags=flags, next_wr=self.chain[-1])
            request.set_wr_rdma(self.rkey, self.remote_address)
            self.chain.append(request)

        def loop(turns: int, post: Any = self.qp.post_send, poll: Any = self.cq.poll, first: Any = request) -> None:
            for _ in repeat(None, turns):
                post(first)
                while not (done := poll()[1]):
                    pass
                if done[0].status:
                    raise RuntimeError(done[0])

        return loop

    def single(self, size: int) -> Loop:
        return self._loop(size, 1)

    def batch(self, size: int) -> Loop:
        return self._loop(size, BATCH)


class Rdma4py:
    def __init__(self, memory: mmap.mmap) -> None:
        ib = self.ib = import_module("ibverbs")
        self.context = ib.get_device_list()[0].open()
        self.access = ib.AccessFlags.LOCAL_WRITE | ib.AccessFlags.REMOTE_WRITE
        self.pd = self.context.alloc_pd()
        self.cq = self.context.create_cq(BATCH)
        self.mr = self.pd.reg_mr(address_of(memory), len(memory), self.access)
        self.qp = self.pd.create_qp(ib.QPInitAttr(self.cq, self.cq, qp_type=ib.QPType.RC, max_send_wr=BATCH))

    def card(self) -> Any:
        port, gid = self.context.query_port(PORT), self.context.query_gid(PORT, 0)
        return self.ib.local_qp_info(self.qp, port, gid, port=PORT).to_bytes(), self.mr.addr, self.mr.rkey

    def connect(self, card: Any) -> None:
        peer, self.remote_address, self.rkey = card
        self.ib.connect_rc(self.qp, self.ib.QPInfo.from_bytes(peer), port=PORT, sgid_index=0, access=self.access)

    def _request(self, size: int, flags: int) -> Any:
        entries, opcode = [self.ib.SGE(self.mr, size)], self.ib.WROpcode.RDMA_WRITE
        return self.ib.SendWR(0, entries, opcode, flags, self.remote_address, self.rkey)

    def _loop(self, work: Any) -> Loop:
        def loop(turns: int, post: Any = self.qp.post_send, poll: Any = self.cq.poll, work: Any = work) -> None:
            for _ in repeat(None, turns):
                post(work)
                while not (done := poll(1)):
                    pass
                if done[0].status:
                    raise RuntimeError(done[0])

        return loop

    def single(self, size: int) -> Loop:
        return self._loop(self._request(size, self.ib.SendFlags.SIGNALED))

    def batch(self, size: int) -> Loop:
        return self._loop([self._request(size, flags) for flags in [0] * (BATCH - 1) + [self.ib.SendFlags.SIGNALED]])


LIBRARIES: dict[str, Callable[[mmap.mmap], Library]] = {"anyverbs": Anyverbs, "pyverbs": Pyverbs, "rdma4py": Rdma4py}


def allocate(size: int, shareable: bool) -> mmap.mmap:
    if shareable:
        file = os.memfd_create("python-writes")
        os.ftruncate(file, size)
        return mmap.mmap(file, size)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def pattern(size: int) -> bytes:
    return (bytes(range(1, 256)) * (size // 255 + 1))[:size]


def join(options: argparse.Namespace, side: int, pipe: Connection) -> tuple[Library, mmap.mmap]:
    if options.cpus:
        os.sched_setaffinity(0, [options.cpus[side]])
    memory = allocate(options.size, options.memory == "shareable")
    library = LIBRARIES[options.library](memory)
    pipe.send(library.card())
    library.connect(pipe.recv())
    pipe.send("connected")
    pipe.recv()
    return library, memory


def target(options: argparse.Namespace, pipe: Connection) -> None:
    _library, memory = join(options, 1, pipe)
    pipe.recv()
    pipe.send(memory[:] == pattern(options.size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("mode", choices=["single", "batch"])
    parser.add_argument("size", type=int, help="bytes in each write")
    parser.add_argument("writes", type=int, help="how many to time")
    parser.add_argument("--memory", choices=["shareable", "ordinary"], default="shareable")
    parser.add_argument("--cpus", type=int, nargs=2, metavar=("WRITER", "TARGET"))
    options = parser.parse_args()

    pipe, far_end = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=target, args=(options, far_end), daemon=True).start()
    far_end.close()
    library, memory = join(options, 0, pipe)
    memory[:] = pattern(options.size)
    loop, each = (library.single(options.size), 1) if options.mode == "single" else (library.batch(options.size), BATCH)
    turns = max(options.writes // each, 1)
    loop(turns // 10 + 1)
    start = time.perf_counter()
    loop(turns)
    rate = turns * each / (time.perf_counter() - start)
    pipe.send("done")
    if not pipe.recv():
        raise SystemExit("the target does not hold what was written")
    print(f"writes_per_second {rate:.6f}\nbytes_per_second {rate * options.size:.6f}")


if __name__ == "__main__":
    main()
