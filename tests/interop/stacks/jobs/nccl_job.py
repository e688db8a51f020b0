"""Drives NCCL's InfiniBand transport with host memory, as NCCL's proxy thread would. Usage: nccl_job.py sizes|stream

NCCL's collectives need a GPU, but the table of network functions under them does not.
"""

import collections
import ctypes
import mmap
import os
import subprocess
import sys
import sysconfig
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from meeting import HOST, PEER, exchange, rounds_through_a_fault, until
from payload import check, payload

LIBRARY = f"{sysconfig.get_path('purelib')}/nvidia/nccl/lib/libnccl.so.2"
# The members of ncclNet_v12_t, in order.
MEMBERS = """name init devices getProperties listen connect accept regMr regMrDmaBuf deregMr isend irecv iflush test
    closeSend closeRecv closeListen getDeviceMr irecvConsumed makeVDevice finalize"""
HANDLE_BYTES = 128
MOST_MERGED_DEVICES = 8
HOST_MEMORY = 1
DEFAULT_TRAFFIC_CLASS = -1
SIZES = [0, 1, 8, 4095, 4096, 65537, 1 << 20, 4 << 20] * 3
STREAM_BYTES = 1 << 20
SLOTS = 4
SLOT_BYTES = max(SIZES)
# With failover, NCCL takes a message's size from its last write, which is empty when it routes adaptively.
REPORTS_SIZES = "NCCL_IB_RESILIENCY_PORT_FAILOVER" not in os.environ


class Transport:
    def __init__(self):
        # The table is not exported. The static symbols say how far it lies from a function that is.
        listing = subprocess.run(["nm", "--defined-only", LIBRARY], capture_output=True, text=True, check=True).stdout
        offsets = {name: int(value, 16) for value, _, name in map(str.split, listing.splitlines())}
        base = ctypes.cast(ctypes.CDLL(LIBRARY).ncclGetVersion, c_void_p).value - offsets["ncclGetVersion"]
        names = MEMBERS.split()
        self.members = dict(zip(names, (c_void_p * len(names)).from_address(base + offsets["ncclNetIb"]), strict=True))
        self.context = c_void_p()
        self.call("init", byref(self.context), c_uint64(1), byref(c_int(DEFAULT_TRAFFIC_CLASS)), None, None)

    def call(self, name, *arguments):
        if result := ctypes.CFUNCTYPE(c_int)(self.members[name])(*arguments):
            raise SystemExit(f"NCCL's {name} returned {result}")

    def make(self, name, *arguments):
        """For the functions whose last argument takes what they make. That is null if they want another try."""
        made = c_void_p()
        self.call(name, *arguments, byref(made))
        return made

    def merge_all_devices(self):
        """Returns one device that has every rail, as NCCL makes for cards that lie near one another."""
        count, merged = c_int(), c_int(0)
        self.call("devices", byref(count))
        if count.value > 1:
            self.call("makeVDevice", byref(merged), (c_int * (1 + MOST_MERGED_DEVICES))(count, *range(count.value)))
        print(f"rails: {count.value}", flush=True)
        return merged

    def connect(self):
        """Returns a connection to the other host, and one from it."""
        device, handle = self.merge_all_devices(), ctypes.create_string_buffer(HANDLE_BYTES)
        listener = self.make("listen", self.context, device, handle)
        peer = ctypes.create_string_buffer(exchange("handle", handle.raw), HANDLE_BYTES)
        outward, inward = c_void_p(), c_void_p()

        def advance():
            if not outward:
                self.call("connect", self.context, device, peer, byref(outward), byref(c_void_p()))
            if not inward:
                self.call("accept", listener, byref(inward), byref(c_void_p()))
            return outward and inward

        until(advance, "the connections")
        self.call("closeListen", listener)
        return Sender(self, outward), Receiver(self, inward)


class End:
    """One end of a connection, with a ring of slots for the messages in flight."""

    def __init__(self, transport, connection):
        self.transport, self.connection = transport, connection
        self.memory = mmap.mmap(-1, SLOTS * SLOT_BYTES, flags=mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.region = transport.make(
            "regMr", connection, c_void_p(self.address), c_size_t(len(self.memory)), HOST_MEMORY
        )
        self.in_flight = collections.deque()

    def move(self, messages):
        total = 0
        for number, size in messages:
            if len(self.in_flight) == SLOTS:
                total += self.finish_oldest()
            offset = number % SLOTS * SLOT_BYTES
            self.in_flight.append((self.start(offset, number, size), offset, number, size))
        while self.in_flight:
            total += self.finish_oldest()
        return total

    def finish_oldest(self):
        request, offset, number, size = self.in_flight.popleft()
        done, moved = c_int(), c_int()
        until(lambda: self.transport.call("test", request, byref(done), byref(moved)) or done, f"message {number}")
        if REPORTS_SIZES and moved.value != size:
            raise SystemExit(f"NCCL reports {moved.value} bytes for message {number}, which has {size}")
        self.finished(offset, number, size)
        return size

    def finished(self, offset, number, size):
        pass

    def close(self):
        self.transport.call("deregMr", self.connection, self.region)
        self.transport.call(self.closer, self.connection)


class Sender(End):
    closer = "closeSend"

    def start(self, offset, number, size):
        self.memory[offset : offset + size] = payload((HOST, number), size)
        arguments = self.connection, c_void_p(self.address + offset), c_size_t(size), 0, self.region, None
        return until(lambda: self.transport.make("isend", *arguments), f"leave to send message {number}")


class Receiver(End):
    closer = "closeRecv"

    def start(self, offset, number, size):
        lists = c_void_p(self.address + offset), c_size_t(SLOT_BYTES), c_int(0), self.region, c_void_p()
        return until(lambda: self.transport.make("irecv", self.connection, 1, *map(byref, lists)), "a free request")

    def finished(self, offset, number, size):
        check(f"message {number}", self.memory[offset : offset + size], payload((PEER, number), size))


def main(mode):
    transport = Transport()
    sender, receiver = transport.connect()
    for source in (0, 1) if mode == "sizes" else (0,):
        messages = enumerate(SIZES) if mode == "sizes" else ((n, STREAM_BYTES) for n in rounds_through_a_fault())
        if source == HOST:
            sender.move(messages)
        else:
            print(f"checked {receiver.move(messages)} bytes", flush=True)
    exchange("done")
    sender.close()
    receiver.close()
    transport.call("finalize", transport.context)


main(sys.argv[1])
