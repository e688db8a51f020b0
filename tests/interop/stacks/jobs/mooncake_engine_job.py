"""Mooncake's transfer engine writes to the other host, and reads from it. Usage: mooncake_engine_job.py sizes|stream"""

import ctypes
import socket
import sys

from meeting import HOST, PEER, exchange, rounds_through_a_fault
from mooncake.engine import TransferEngine
from payload import check, payload

SIZES = [1, 8, 4095, 65537, 1 << 20, 4 << 20]
STREAM_BYTES = 1 << 20
# The buffer has three parts: what this host offers, what it has read, and what the other has written.
PART_BYTES = sum(SIZES)
OFFERED, READ, WRITTEN = 0, PART_BYTES, 2 * PART_BYTES


def succeed(status):
    if status != 0:
        raise SystemExit(f"Mooncake returned {status}")


def sizes(engine, peer, here, there):
    offsets = [sum(SIZES[:index]) for index in range(len(SIZES))]
    engine.write_bytes_to_buffer(here + OFFERED, payload(HOST, PART_BYTES), PART_BYTES)
    exchange("filled")
    for offset, size in zip(offsets, SIZES, strict=True):
        succeed(engine.transfer_sync_write(peer, here + OFFERED + offset, there + WRITTEN + offset, size))
    targets, sources = ([start + offset for offset in offsets] for start in (here + READ, there + OFFERED))
    succeed(engine.batch_transfer_sync_read(peer, targets, sources, SIZES))
    exchange("written")
    for what, part in (("the reads", READ), ("the writes", WRITTEN)):
        check(what, engine.read_bytes_from_buffer(here + part, PART_BYTES), payload(PEER, PART_BYTES))
    print(f"checked {2 * PART_BYTES} bytes", flush=True)


def stream(engine, peer, here, there):
    """Host 0 reads back each message that it writes. Host 1 only lends its memory."""
    if HOST != 0:
        return
    total = 0
    for number in rounds_through_a_fault():
        message = payload(number, STREAM_BYTES)
        engine.write_bytes_to_buffer(here + OFFERED, message, STREAM_BYTES)
        succeed(engine.transfer_sync_write(peer, here + OFFERED, there + WRITTEN, STREAM_BYTES))
        succeed(engine.transfer_sync_read(peer, here + READ, there + WRITTEN, STREAM_BYTES))
        check(f"message {number}", engine.read_bytes_from_buffer(here + READ, STREAM_BYTES), message)
        total += STREAM_BYTES
    print(f"checked {total} bytes", flush=True)


def main(mode):
    engine = TransferEngine()
    # P2PHANDSHAKE does without a metadata server, and the empty list of devices takes them all.
    succeed(engine.initialize(socket.gethostname(), "P2PHANDSHAKE", "rdma", ""))
    memory = ctypes.create_string_buffer(3 * PART_BYTES)
    here = ctypes.addressof(memory)
    succeed(engine.register_memory(here, len(memory)))
    peer, there = exchange("segment", (f"{socket.gethostname()}:{engine.get_rpc_port()}", here))
    {"sizes": sizes, "stream": stream}[mode](engine, peer, here, there)
    exchange("done")
    succeed(engine.unregister_memory(here))


main(sys.argv[1])
