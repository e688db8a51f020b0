"""Messages between two processes, over a Connection or over the kernel's sockets.

Usage: python_messages.py round-trip|large anyverbs|socket

round-trip gives the processor time of both processes for an echo of 8 bytes under asyncio, beside TCP streams. large
gives the rate of 64 MiB messages, each of which is answered once it is in the receiver's buffer, beside a Unix socket.
"""

import asyncio
import multiprocessing
import socket
import statistics
import sys
import time
from collections.abc import Awaitable, Callable

import anyverbs

TRIPS = 10_000
LARGE_BYTES = 64 << 20
LARGE_MESSAGES = 15


async def echo(
    is_first: bool, send: Callable[[bytes], Awaitable[None] | None], receive: Callable[[], Awaitable[bytes]]
) -> float:
    start, message = time.process_time(), b"12345678"
    for _ in range(TRIPS):
        if not is_first:
            message = await receive()
        if (sending := send(message)) is not None:
            await sending
        if is_first and await receive() != message:
            sys.exit("the echo is wrong")
    return (time.process_time() - start) / TRIPS


async def echo_on(is_first: bool, line: anyverbs.Connection | socket.socket) -> float:
    if isinstance(line, anyverbs.Connection):
        return await echo(is_first, line.send_async, line.receive_async)
    reader, writer = await asyncio.open_connection(sock=line)
    return await echo(is_first, writer.write, lambda: reader.readexactly(8))


def send_large(is_first: bool, line: anyverbs.Connection | socket.socket) -> float:
    def send(data: memoryview) -> None:
        line.send(data) if isinstance(line, anyverbs.Connection) else line.sendall(data)

    def receive(into: memoryview) -> None:
        if isinstance(line, anyverbs.Connection):
            line.receive_into(into)
        else:
            line.recv_into(into, 0, socket.MSG_WAITALL)

    message, answer = memoryview(bytearray(b"x" if is_first else b"-") * LARGE_BYTES), memoryview(bytearray(1))
    seconds = []
    for _ in range(LARGE_MESSAGES):
        start = time.perf_counter()
        send(message) if is_first else receive(message)
        receive(answer) if is_first else send(answer)
        seconds.append(time.perf_counter() - start)
    if message != b"x" * LARGE_BYTES:
        sys.exit("the message is wrong")
    return LARGE_BYTES / statistics.median(seconds)


def take_part(is_first: bool, mode: str, line: anyverbs.Connection | socket.socket) -> float:
    return asyncio.run(echo_on(is_first, line)) if mode == "round-trip" else send_large(is_first, line)


def answer(mode: str, way: int | socket.socket, results: "multiprocessing.Queue[float]") -> None:
    with anyverbs.connect("", way) if isinstance(way, int) else way as line:
        results.put(take_part(False, mode, line))


def socket_pair(mode: str) -> tuple[socket.socket, socket.socket]:
    if mode == "large":
        return socket.socketpair()
    with socket.create_server(("127.0.0.1", 0)) as server:
        return socket.create_connection(server.getsockname()), server.accept()[0]


def main(mode: str, library: str) -> int | None:
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    near, far = socket_pair(mode)
    with anyverbs.listen() as listener:
        peer = context.Process(
            target=answer, args=(mode, far if library == "socket" else listener.local_address.port, results)
        )
        peer.start()
        with near if library == "socket" else listener.accept() as line:
            ours, theirs = take_part(True, mode, line), results.get()
    print(f"ns {(ours + theirs) * 1e9:f}" if mode == "round-trip" else f"bytes_per_second {ours:f}")
    peer.join()
    return peer.exitcode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
