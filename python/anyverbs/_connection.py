"""A reliable connection with messages and one-sided operations, and nothing to post or poll by hand."""

import errno
import os
import sys
import time
import warnings
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Self, TypeVar, Unpack, overload

from anyverbs import _native
from anyverbs._batches import BatchOptions, Here, There, Transfer, as_buffer, start_batch, transfer_of
from anyverbs._buffers import Buffer
from anyverbs._devices import ProtectionDomain
from anyverbs._enums import Access
from anyverbs._errors import ClosedError, DisconnectedError, Error, InvalidArgumentError, TimedOutError, WorkError
from anyverbs._exits import ExitHook
from anyverbs._hosts import SocketAddress
from anyverbs._memory import MemoryRegion
from anyverbs._native import Owner, RemoteBuffer, Slice, Work
from anyverbs._owners import adopt
from anyverbs._tensors import RemoteTensors, Tensors
from anyverbs._waiting import deadline_after, wait, wait_async, wake

T = TypeVar("T")

Message = Buffer | MemoryRegion | Slice | RemoteBuffer | RemoteTensors
_REGISTERED = (MemoryRegion, Slice)
_LONGEST_NATIVE_WAIT = 0.05  # Ctrl-C and close() wait this long at most.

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
    _flushed = 0  # The ticket up to which operations had finished when it was closed.
    _words: list[MemoryRegion]  # Idle places for the results of atomics.

    def __init__(self) -> None:
        raise TypeError("a Connection comes from anyverbs.connect() or Listener.accept()")

    def send(self, message: Message, timeout: float | None = None) -> None:
        """Copies a message of any size, and returns when it is on its way. It arrives after earlier writes.

        A region or a slice of over 8 KiB is not copied, so the call waits for the peer. After a timeout theirs goes on.
        """
        if isinstance(message, _REGISTERED):
            self.wait(self._begin(Work.send(message), timeout), timeout)
        else:
            self._wait("Connection.send", timeout, _native.try_send, as_buffer(message))
        if _exit.has_run:
            _linger_at_exit()

    async def send_async(self, message: Message, timeout: float | None = None) -> None:
        """send(), for asyncio. The tasks of one loop send in the order of their calls."""
        if isinstance(message, _REGISTERED):
            ticket = await self._wait_async("Connection.send", timeout, _native.start, Work.send(message))
            await self.wait_async(ticket, timeout)
        else:
            await self._wait_async("Connection.send", timeout, _native.try_send, as_buffer(message))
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

    def __iter__(self) -> Iterator[bytes]:
        """Each message, until either side closes the connection. Any other end raises."""
        with _until_closed():
            while True:
                yield self.receive()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _until_closed():
            while True:
                yield await self.receive_async()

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

    def receive_remote_tensors(self, timeout: float | None = None) -> RemoteTensors:
        """Receives a description of tensors that the peer sent. Any other message raises, and stays."""
        call = "Connection.receive_remote_tensors"
        return RemoteTensors.from_bytes(self._wait(call, timeout, _native.try_receive_remote_tensors))

    async def receive_remote_tensors_async(self, timeout: float | None = None) -> RemoteTensors:
        """receive_remote_tensors(), for asyncio."""
        call = "Connection.receive_remote_tensors"
        return RemoteTensors.from_bytes(await self._wait_async(call, timeout, _native.try_receive_remote_tensors))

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
        """Another owner of the domain to register memory in. All connections on the same devices share it."""
        return adopt(ProtectionDomain, _native.domain_of(self))

    @property
    def devices(self) -> list[str]:
        """The names of the devices whose rails still work."""
        names: list[str] = _native.rails(self)
        return names

    @overload
    def register(self, buffer: Mapping[str, Buffer], access: Access | None = None) -> Tensors: ...
    @overload
    def register(self, buffer: Buffer, access: Access | None = None) -> MemoryRegion: ...
    def register(self, buffer: Buffer | Mapping[str, Buffer], access: Access | None = None) -> MemoryRegion | Tensors:
        """MemoryRegion(connection.domain, buffer, access), or Tensors for a mapping such as a state dict."""
        if isinstance(buffer, Mapping):
            return Tensors(self.domain, buffer, access)
        return MemoryRegion(self.domain, buffer, access)

    def write(
        self, source: Here, target: There = None, timeout: float | None = None, **options: Unpack[BatchOptions]
    ) -> None:
        """Returns when the bytes are in the peer's memory. It takes one of:

        - A region or a slice, all of which goes to the start of a RemoteBuffer.
        - A list of such (local, remote) pairs, and no `target`.
        - Tensors, or a mapping that is registered for this call, and the peer's RemoteTensors.

        names: only the tensors with these names. By default all, which both sides must then have.
        pages: only the pages with these numbers. They have `page_size` bytes, or lie along each tensor's first axis.
        remote_pages: their numbers at the peer, if those differ.
        notify: a message that the peer receives after all the data.
        id: any object. It comes back in a WorkError.
        """
        deadline_after(timeout)  # A bad one must start nothing.
        self.wait(start_batch(self, True, source, target, options), timeout)

    async def write_async(
        self, source: Here, target: There = None, timeout: float | None = None, **options: Unpack[BatchOptions]
    ) -> None:
        """write(), for asyncio."""
        await self._move_async(True, source, target, timeout, options)

    def read(
        self, into: Here, source: There = None, timeout: float | None = None, **options: Unpack[BatchOptions]
    ) -> None:
        """Fills all of `into` from the start of `source`. It takes what write() does."""
        deadline_after(timeout)
        self.wait(start_batch(self, False, into, source, options), timeout)

    async def read_async(
        self, into: Here, source: There = None, timeout: float | None = None, **options: Unpack[BatchOptions]
    ) -> None:
        """read(), for asyncio."""
        await self._move_async(False, into, source, timeout, options)

    def start_write(self, source: Here, target: There = None, **options: Unpack[BatchOptions]) -> Transfer:
        """write(), but it returns at once, and goes on while the program computes."""
        return transfer_of(self, start_batch(self, True, source, target, options))

    def start_read(self, into: Here, source: There = None, **options: Unpack[BatchOptions]) -> Transfer:
        """read(), but it returns at once, and goes on while the program computes."""
        return transfer_of(self, start_batch(self, False, into, source, options))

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

    def start(self, work: Work) -> Transfer:
        """Starts a write, read, atomic or send of one slice, and never waits. Operations finish in order."""
        return transfer_of(self, _native.start(self, work))

    def wait(self, ticket: int, timeout: float | None = None) -> None:
        """Waits until the operation with that ticket has finished."""
        if not self._was_flushed(ticket):
            self._wait("Connection.wait", timeout, _drive, ticket, deadline_after(timeout))

    async def wait_async(self, ticket: int, timeout: float | None = None) -> None:
        """wait(), for asyncio."""
        if not self._was_flushed(ticket):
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
        started = 0
        with suppress(Error):
            started = _native.mark(self)[0]
        try:
            yield
            self._flushed = started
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

    async def _move_async(
        self, writes: bool, local: Here, remote: There, timeout: float | None, options: BatchOptions
    ) -> None:
        deadline = deadline_after(timeout)
        if options.get("notify") is None:
            ticket = start_batch(self, writes, local, remote, options)
        else:  # Its message takes its turn among the sends of earlier tasks.
            ticket = await self._wait_async("Connection.send", timeout, start_batch, writes, local, remote, options)
            timeout = timeout and max(deadline - time.monotonic(), 0)
        await self.wait_async(ticket, timeout)

    def _was_flushed(self, ticket: int) -> bool:
        if not isinstance(ticket, Transfer):
            return False
        if ticket._connection is not self:
            raise InvalidArgumentError(errno.EINVAL, "ticket", f"{ticket!r} is another connection's. Call its wait()")
        return ticket <= self._flushed

    def _has_finished(self, ticket: int) -> bool:
        return self._was_flushed(ticket) or _native.try_wait(self, ticket)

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


def _drive(connection: Connection, ticket: int, deadline: float) -> bool:
    return _native.try_wait(connection, ticket, min(max(deadline - time.monotonic(), 0), _LONGEST_NATIVE_WAIT))


@contextmanager
def _until_closed() -> Iterator[None]:
    try:
        yield
    except DisconnectedError as error:
        if error.errno != errno.EPIPE:
            raise
    except ClosedError:
        pass


def make_connection(native: Owner, linger: float | None) -> Connection:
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
