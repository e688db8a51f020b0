"""A reliable connection with messages and one-sided operations, and nothing to post or poll by hand."""

import os
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Self, TypeVar

from anyverbs import _native
from anyverbs._buffers import Buffer
from anyverbs._devices import ProtectionDomain
from anyverbs._enums import Access
from anyverbs._errors import DisconnectedError, Error, TimedOutError, WorkError
from anyverbs._exits import ExitHook
from anyverbs._hosts import SocketAddress, look_up, look_up_async
from anyverbs._memory import MemoryRegion
from anyverbs._native import Owner, RemoteBuffer, Slice, Work
from anyverbs._owners import adopt
from anyverbs._sizes import Size, in_bytes
from anyverbs._waiting import deadline_after, wait, wait_async, wake

T = TypeVar("T")

_SEND_BUFFER, _RECEIVE_BUFFER, _LINGER = _native.connection_defaults()

_made: weakref.WeakValueDictionary[int, "Connection"] = weakref.WeakValueDictionary()


class Connection(Owner):
    """What connect() and Listener.accept() give. Any threads and tasks may use it at once.

    When it has ended, messages that had arrived can still be received. Every other call raises DisconnectedError, or
    WorkError if an operation failed. After a timeout or a cancellation, a send has sent nothing and a receive has
    consumed nothing; a one-sided operation goes on, keeps its memory alive, and flush() waits for it.
    """

    _linger: float | None
    _process = 0
    _knows_of_loss = False  # The program has accepted that messages may be lost, or has been told.
    _words: list[MemoryRegion]  # Idle places for the results of atomics.

    def __init__(self) -> None:
        raise TypeError("a Connection comes from anyverbs.connect() or Listener.accept()")

    def send(self, message: Buffer | RemoteBuffer, timeout: float | None = None) -> None:
        """Copies a message of any size, and returns when it is on its way. It arrives after earlier writes."""
        self._wait("Connection.send", timeout, _native.try_send, _as_buffer(message))
        if _exit.has_run:
            _linger_at_exit()

    async def send_async(self, message: Buffer | RemoteBuffer, timeout: float | None = None) -> None:
        """send(), for asyncio. The tasks of one loop send in the order of their calls."""
        await self._wait_async("Connection.send", timeout, _native.try_send, _as_buffer(message))
        if _exit.has_run:
            _linger_at_exit()

    def receive(self, timeout: float | None = None) -> bytes:
        """Waits for the next message."""
        message: bytes = self._wait("Connection.receive", timeout, _native.try_receive)
        return message

    async def receive_async(self, timeout: float | None = None) -> bytes:
        """receive(), for asyncio."""
        message: bytes = await self._wait_async("Connection.receive", timeout, _native.try_receive)
        return message

    def receive_into(self, buffer: Buffer, timeout: float | None = None) -> int:
        """Receives into any writable buffer, and returns the size. A message that does not fit raises, and stays."""
        size: int = self._wait("Connection.receive_into", timeout, _native.try_receive_into, buffer)
        return size

    async def receive_into_async(self, buffer: Buffer, timeout: float | None = None) -> int:
        """receive_into(), for asyncio."""
        size: int = await self._wait_async("Connection.receive_into", timeout, _native.try_receive_into, buffer)
        return size

    def receive_remote(self, timeout: float | None = None) -> RemoteBuffer:
        """Receives a RemoteBuffer that the peer sent. Any other message raises, and stays."""
        remote: RemoteBuffer = self._wait("Connection.receive_remote", timeout, _native.try_receive_remote)
        return remote

    async def receive_remote_async(self, timeout: float | None = None) -> RemoteBuffer:
        """receive_remote(), for asyncio."""
        remote: RemoteBuffer = await self._wait_async("Connection.receive_remote", timeout, _native.try_receive_remote)
        return remote

    def peek(self, timeout: float | None = None) -> int:
        """Waits for the next message, and returns its size without taking it."""
        size: int = self._wait("Connection.peek", timeout, _native.try_peek)
        return size

    async def peek_async(self, timeout: float | None = None) -> int:
        """peek(), for asyncio."""
        size: int = await self._wait_async("Connection.peek", timeout, _native.try_peek)
        return size

    @property
    def domain(self) -> ProtectionDomain:
        """Another owner of the domain to register memory in. All connections on one device share it."""
        return adopt(ProtectionDomain, _native.domain_of(self))

    def register(self, buffer: Buffer, access: Access | None = None) -> MemoryRegion:
        """MemoryRegion(connection.domain, buffer, access)."""
        return MemoryRegion(self.domain, buffer, access)

    def write(self, source: MemoryRegion | Slice, target: RemoteBuffer, timeout: float | None = None) -> None:
        """Copies all of `source` to the start of `target`, and returns when it is in the peer's memory."""
        self.wait(self._begin(Work.write(source, target), timeout), timeout)

    async def write_async(
        self, source: MemoryRegion | Slice, target: RemoteBuffer, timeout: float | None = None
    ) -> None:
        """write(), for asyncio."""
        await self.wait_async(self._begin(Work.write(source, target), timeout), timeout)

    def read(self, into: MemoryRegion | Slice, source: RemoteBuffer, timeout: float | None = None) -> None:
        """Fills all of `into` from the start of `source`."""
        self.wait(self._begin(Work.read(into, source), timeout), timeout)

    async def read_async(self, into: MemoryRegion | Slice, source: RemoteBuffer, timeout: float | None = None) -> None:
        """read(), for asyncio."""
        await self.wait_async(self._begin(Work.read(into, source), timeout), timeout)

    def fetch_add(self, word: RemoteBuffer, addend: int, timeout: float | None = None) -> int:
        """Adds to the aligned 8 bytes at `word`, and returns their former value, unsigned."""
        old = self._take_word()
        self.wait(self._begin(Work.fetch_add(old, word, addend), timeout), timeout)
        return self._give_back(old)

    async def fetch_add_async(self, word: RemoteBuffer, addend: int, timeout: float | None = None) -> int:
        """fetch_add(), for asyncio."""
        old = self._take_word()
        await self.wait_async(self._begin(Work.fetch_add(old, word, addend), timeout), timeout)
        return self._give_back(old)

    def compare_swap(self, word: RemoteBuffer, expected: int, desired: int, timeout: float | None = None) -> int:
        """Replaces the aligned 8 bytes at `word` if they are `expected`, and returns their former value, unsigned."""
        old = self._take_word()
        self.wait(self._begin(Work.compare_swap(old, word, expected, desired), timeout), timeout)
        return self._give_back(old)

    async def compare_swap_async(
        self, word: RemoteBuffer, expected: int, desired: int, timeout: float | None = None
    ) -> int:
        """compare_swap(), for asyncio."""
        old = self._take_word()
        await self.wait_async(self._begin(Work.compare_swap(old, word, expected, desired), timeout), timeout)
        return self._give_back(old)

    def start(self, work: Work) -> int:
        """Starts a write, read or atomic of one slice, and never waits. Returns a ticket; they finish in order."""
        return _native.start(self, work)

    def wait(self, ticket: int, timeout: float | None = None) -> None:
        """Waits until the operation with that ticket has finished."""
        self._wait("Connection.wait", timeout, _native.try_wait, ticket)

    async def wait_async(self, ticket: int, timeout: float | None = None) -> None:
        """wait(), for asyncio."""
        await self._wait_async("Connection.wait", timeout, _native.try_wait, ticket, rank=ticket)

    def flush(self, timeout: float | None = None) -> None:
        """Waits until every earlier operation has finished and every earlier message is in the peer's memory."""
        self._wait("Connection.flush", timeout, _native.try_flush, *_native.mark(self))

    async def flush_async(self, timeout: float | None = None) -> None:
        """flush(), for asyncio."""
        await self._wait_async("Connection.flush", timeout, _native.try_flush, *_native.mark(self))

    def disconnect(self) -> None:
        """Ends it without lingering, and wakes all that wait on it. A stopped peer can delay this by 2 seconds."""
        _native.disconnect(self)
        self._knows_of_loss = True
        wake(self)

    def close(self) -> None:
        """Waits up to `linger` seconds for what was sent to arrive, and ends it. So does dropping it.

        If that time runs out, or the connection ends first, it is closed all the same, with a RuntimeWarning.
        """
        with self._closing():
            self.flush(self._linger)

    async def close_async(self) -> None:
        """close(), for asyncio. So does `async with`."""
        with self._closing():
            await self.flush_async(self._linger)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *details: object) -> None:
        await self.close_async()

    def __del__(self, process: Callable[[], int] = os.getpid) -> None:
        # A forked child must not wait on what its parent owns.
        if self._process == process() and not self.closed:
            self.close()

    @property
    def is_connected(self) -> bool:
        """False once it is known to have ended."""
        return _native.is_connected(self)

    def arm(self) -> bool:
        """For your own event loop, after calls with timeout=0 have failed. Sleep on fileno() if this is true.

        If it is false, something has happened: first try all of those calls again.
        """
        return _native.arm_connection(self)

    def fileno(self) -> int:
        """The descriptor to sleep on after arm()."""
        return _native.descriptor(self)

    @property
    def local_address(self) -> SocketAddress:
        """Its own host and port."""
        return SocketAddress(*_native.local_address(self))

    @property
    def peer_address(self) -> SocketAddress:
        """The peer's host and port."""
        return SocketAddress(*_native.peer_address(self))

    @contextmanager
    def _closing(self) -> Iterator[None]:
        knew = self._knows_of_loss
        try:
            yield
        except (TimedOutError, DisconnectedError, WorkError) as error:
            self._knows_of_loss = knew
            self._warn_of_loss(has_ended=not isinstance(error, TimedOutError))
        except Error:
            pass  # It is closed already, is the parent's, or was never made.
        finally:
            Owner.close(self)

    def _warn_of_loss(self, *, has_ended: bool) -> None:
        if self._linger == 0 or self._knows_of_loss:
            return
        what = (
            "ended before all that it sent was known to have arrived. Call flush() to learn why"
            if has_ended
            else f"is closed, and not all that it sent arrived within its linger of {self._linger} s. "
            "Call flush() first, raise linger"
        )
        self._linger = 0  # It has had its time.
        warnings.warn(f"{self!r} {what}, or call disconnect() to accept that", RuntimeWarning, stacklevel=5)

    def _wait(self, call: str, timeout: float | None, attempt: Callable[..., T | None], *arguments: object) -> T:
        try:
            return wait(call, self, partial(attempt, self, *arguments), timeout, self.arm)
        except (DisconnectedError, WorkError):
            self._knows_of_loss = True
            raise

    async def _wait_async(
        self,
        call: str,
        timeout: float | None,
        attempt: Callable[..., T | None],
        *arguments: object,
        rank: int | None = None,
    ) -> T:
        try:
            return await wait_async(call, self, partial(attempt, self, *arguments), timeout, self.arm, rank)
        except (DisconnectedError, WorkError):
            self._knows_of_loss = True
            raise

    def _begin(self, work: Work, timeout: float | None) -> int:
        deadline_after(timeout)  # A bad one must start nothing.
        return _native.start(self, work)

    def _take_word(self) -> MemoryRegion:
        try:
            return self._words.pop()
        except IndexError:
            return self.register(bytearray(8))

    def _give_back(self, word: MemoryRegion) -> int:
        value = int.from_bytes(word.memory, sys.byteorder)
        self._words.append(word)
        return value

    def _details(self) -> str:
        return f"{self.local_address} to {self.peer_address}" if self.is_connected else "not connected"


def _as_buffer(message: Buffer | RemoteBuffer) -> Buffer:
    return bytes(message) if isinstance(message, RemoteBuffer) else message


def _budgets(sends: Size, receives: Size) -> tuple[int, int]:
    return in_bytes(sends, "send_buffer"), in_bytes(receives, "receive_buffer")


def _make_connection(native: Owner, linger: float | None) -> Connection:
    connection = adopt(Connection, native)
    connection._linger, connection._words, connection._process = linger, [], os.getpid()
    _made[id(connection)] = connection
    _exit.renew()
    return connection


def _is_unflushed(connection: Connection, mark: tuple[int, int, int]) -> bool:
    """Asking also reads the long messages of its peer, which may be in this process."""
    try:
        _native.is_connected(connection)  # It polls, which a flush that is done does not.
        return not _native.try_flush(connection, *mark)
    except (DisconnectedError, WorkError):
        connection._warn_of_loss(has_ended=True)
    except Error:
        pass
    return False


def _linger_at_exit() -> None:
    """A connection of a daemon thread or of a forked worker is never dropped, so what it has sent would be lost."""
    marks = {}
    for reference in _made.valuerefs():
        if (connection := reference()) is not None:
            with suppress(Error):
                marks[connection] = _native.mark(connection)
    deadlines = {connection: deadline_after(connection._linger) for connection in marks}
    try:
        while True:
            for connection, mark in marks.items():
                if not _is_unflushed(connection, mark):
                    deadlines.pop(connection, None)
            if time.monotonic() >= max(deadlines.values(), default=0):
                break
            time.sleep(0.001)
        for connection in deadlines:
            connection._warn_of_loss(has_ended=False)
    finally:
        for connection in deadlines:
            connection._linger = 0  # It has had its time.


_exit = ExitHook(_linger_at_exit)


class Listener(Owner):
    """What listen() gives."""

    _linger: float | None

    def __init__(self) -> None:
        raise TypeError("a Listener comes from anyverbs.listen()")

    def accept(self, timeout: float | None = None) -> Connection:
        """Waits for the next connection."""
        return wait("Listener.accept", self, self._try_accept, timeout)

    async def accept_async(self, timeout: float | None = None) -> Connection:
        """accept(), for asyncio."""
        return await wait_async("Listener.accept", self, self._try_accept, timeout)

    def fileno(self) -> int:
        """A descriptor that is readable while a request waits."""
        return _native.descriptor(self)

    @property
    def local_address(self) -> SocketAddress:
        """Its host and port."""
        return SocketAddress(*_native.local_address(self))

    def _try_accept(self) -> Connection | None:
        found = _native.try_accept(self)
        return None if found is None else _make_connection(found, self._linger)

    def _details(self) -> str:
        return str(self.local_address)


def listen(
    host: str = "",
    port: int = 0,
    *,
    send_buffer: Size = _SEND_BUFFER,
    receive_buffer: Size = _RECEIVE_BUFFER,
    linger: float | None = _LINGER,
) -> Listener:
    """An empty host is every IPv4 address, and port 0 is any free port. The options are those of connect()."""
    deadline_after(linger)
    listener = adopt(Listener, _native.listen(look_up(host), port, *_budgets(send_buffer, receive_buffer)))
    listener._linger = linger
    return listener


def connect(
    host: str,
    port: int,
    timeout: float | None = None,
    *,
    send_buffer: Size = _SEND_BUFFER,
    receive_buffer: Size = _RECEIVE_BUFFER,
    linger: float | None = _LINGER,
) -> Connection:
    """Returns when the peer has accepted. An empty host is this machine. Raises RefusedError if nobody listens.

    send_buffer: send() waits while this many bytes of large messages are on their way.
    receive_buffer: a side that waits to send takes in up to this many bytes, so that both can send before they receive.
    linger: how many seconds closing waits for what was sent to arrive.
    """
    with _connecting(look_up(host), port, send_buffer, receive_buffer, linger) as connection:
        connection._wait("connect", timeout, _native.try_establish)
    return connection


async def connect_async(
    host: str,
    port: int,
    timeout: float | None = None,
    *,
    send_buffer: Size = _SEND_BUFFER,
    receive_buffer: Size = _RECEIVE_BUFFER,
    linger: float | None = _LINGER,
) -> Connection:
    """connect(), for asyncio."""
    with _connecting(await look_up_async(host), port, send_buffer, receive_buffer, linger) as connection:
        await connection._wait_async("connect", timeout, _native.try_establish)
    return connection


@contextmanager
def _connecting(host: str, port: int, sends: Size, receives: Size, linger: float | None) -> Iterator[Connection]:
    deadline_after(linger)
    connection = _make_connection(_native.start_connect(host, port, *_budgets(sends, receives)), linger)
    try:
        yield connection
    except BaseException:
        Owner.close(connection)
        raise
