"""Sends that a CUDA stream starts, and completions that it waits for, with no CPU between. They need an mlx5 device.

A List is prepared ahead of time and submitted to a Stream: CUDA's, or where there is no GPU a thread.
"""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from anyverbs import _native
from anyverbs._addresses import Address, Path, make_address
from anyverbs._buffers import Buffer
from anyverbs._devices import ProtectionDomain, XrcDomain
from anyverbs._enums import Access, Choice, State, Transport
from anyverbs._native import Completion, Owner, Receive, Work
from anyverbs._owners import adopt, fields_of
from anyverbs._queue_pairs import DEFAULTS
from anyverbs._sizes import Size, in_bytes
from anyverbs._waiting import deadline_after, timed_out

__all__ = [
    "CompletionQueue",
    "Condition",
    "List",
    "Memory",
    "Placement",
    "QueuePair",
    "Stream",
    "why_no_cuda",
    "why_no_gdrcopy",
]

_LONGEST_NAP = 0.001
_LONGEST_BLOCK = 0.02  # Between looks at Python's signals.


class Condition(Choice):
    """How a wait compares a 32-bit word with a value."""

    AT_LEAST = 0
    """CUDA's GEQ: the signed difference is not negative, so a counter may wrap."""
    EQUAL = 1
    """CUDA's EQ: the two are equal."""
    ANY_SET = 2
    """CUDA's AND: some bit is set in both."""
    ANY_CLEAR = 3
    """CUDA's NOR: some bit is clear in both."""


class Placement(Choice):
    """Which memory holds flags."""

    HOST = 0
    """The host's memory."""
    GPU = 1
    """The GPU's memory. This needs gdrcopy."""
    PREFER_GPU = 2
    """The GPU's memory where that works, and otherwise the host's."""


def why_no_cuda() -> str:
    """Why there can be no CUDA stream; empty if there can."""
    return str(_native.triggered_faults()[0])


def why_no_gdrcopy() -> str:
    """Why Placement.GPU cannot be had; empty if it can."""
    return str(_native.triggered_faults()[1])


def _naps(call: str, timeout: float | None) -> Iterator[float]:
    """How long to rest before each attempt. Rings have no descriptor to sleep on."""
    deadline, start = deadline_after(timeout), time.monotonic()
    yield 0
    while (now := time.monotonic()) < deadline:
        yield min((now - start) / 8, _LONGEST_NAP, deadline - now)
    raise timed_out(call, timeout)


def _wait(call: str, attempt: Callable[[], Any], timeout: float | None) -> Any:
    for nap in _naps(call, timeout):
        if nap:
            time.sleep(nap)
        if result := attempt():
            break
    return result


async def _wait_async(call: str, attempt: Callable[[], Any], timeout: float | None) -> Any:
    import asyncio  # It would double the time to import the package.

    for nap in _naps(call, timeout):
        if nap:
            await asyncio.sleep(nap)
        if result := attempt():
            break
    return result


class Memory(Owner):
    """Zeroed memory that streams and kernels can reach. MemoryRegion(domain, it.memory) registers it for payloads."""

    def __init__(self, size: Size, placement: Placement | str = Placement.HOST) -> None:
        super().__init__(_native.triggered_allocate(in_bytes(size, "size"), Placement.of(placement)))

    @staticmethod
    def of(buffer: Buffer) -> "Memory":
        """A GPU tensor, or host memory that starts on a page. It is kept alive while a stream may use it."""
        return adopt(Memory, _native.triggered_borrow(buffer))

    @property
    def memory(self) -> memoryview:
        """Its bytes, for the CPU."""
        return memoryview(_native.triggered_view(self))

    @property
    def placement(self) -> Placement:
        """HOST or GPU."""
        return Placement(_native.triggered_placement(self))

    def load(self, offset: int) -> int:
        """The 32-bit word at that offset in bytes, ordered with what streams do."""
        return _native.triggered_load(self, offset)

    def store(self, offset: int, value: int) -> None:
        """Sets such a word."""
        _native.triggered_store(self, offset, value)


class QueuePair(Owner):
    """A queue pair with its own completion queues. The options are those of anyverbs.QueuePair.

    xrc_domain: makes an XRC target. That and a DC target have their own shared receive queue.
    placement: of the doorbell record, and of the flags of waits.

    Lists and streams keep it alive, but close() lets go of the memory of its work: synchronize first.
    """

    def __init__(
        self,
        domain: ProtectionDomain,
        *,
        transport: Transport | str = Transport.RC,
        xrc_domain: XrcDomain | None = None,
        placement: Placement | str = Placement.HOST,
        send_depth: int = DEFAULTS.send_depth,
        receive_depth: int = DEFAULTS.receive_depth,
        send_pieces: int = DEFAULTS.send_pieces,
        receive_pieces: int = DEFAULTS.receive_pieces,
        inline_size: int = DEFAULTS.inline_size,
        access: Access | None = None,
        key: int = DEFAULTS.key,
        path: Path | None = None,
        mtu: int | None = None,
        reads: int | None = None,
        ack_timeout: int = DEFAULTS.ack_timeout,
        retries: int = DEFAULTS.retries,
        rnr_retries: int = DEFAULTS.rnr_retries,
        rnr_timer: int = DEFAULTS.rnr_timer,
    ) -> None:
        options = locals() | {"transport": Transport.of(transport), "path": fields_of(path or Path(), Path, "path")}
        super().__init__(_native.triggered_create_pair(domain, options, Placement.of(placement)))

    @property
    def address(self) -> Address:
        """What the peer passes to connect(), or to AddressHandle."""
        return make_address(_native.parse_address(_native.triggered_address(self)))

    @property
    def state(self) -> State:
        """Its present state. A failed request moves it to ERROR, until reset()."""
        return State(_native.triggered_state(self))

    @property
    def placement(self) -> Placement:
        """HOST or GPU."""
        return Placement(_native.triggered_placement(self))

    @property
    def shared_queue(self) -> int:
        """The number of an XRC target's shared receive queue, which a peer passes as `to`."""
        return _native.triggered_shared_queue(self)

    @property
    def sends(self) -> "CompletionQueue":
        """Where its sends end."""
        return CompletionQueue(self, of_sends=True)

    @property
    def receives(self) -> "CompletionQueue":
        """Where its receives end."""
        return CompletionQueue(self, of_sends=False)

    def connect(self, peer: Address) -> None:
        """Makes an RC, UC or XRC queue pair ready. The peer must do the same before anything is sent to it."""
        _native.triggered_connect(self, _native.serialize_address(fields_of(peer, Address, "peer")))

    def abort(self) -> None:
        """Goes to ERROR. Its work completes as flushed, which ends the waits for it."""
        _native.triggered_abort(self)

    def reset(self) -> None:
        """Makes it as it was when new, and drops its work. No list or stream may still have its sends or waits."""
        _native.triggered_reset(self)

    def post(self, request: Receive | Work | Iterable[Work]) -> None:
        """Posts a receive, or starts work at once, on the CPU."""
        if isinstance(request, Receive):
            _native.triggered_receive(self, request)
        else:
            with List() as now:
                now.send(self, request).run()


class CompletionQueue:
    """QueuePair.sends or QueuePair.receives."""

    def __init__(self, pair: QueuePair, *, of_sends: bool) -> None:
        self._pair, self._of_sends = pair, of_sends

    def poll(self, limit: int = 64) -> list[Completion]:
        """Takes completions in order, and stops at one whose wait has not passed. It never waits."""
        return list(_native.triggered_take(self._pair, self._of_sends, False, limit))

    def retire(self) -> list[Completion]:
        """Takes only those whose waits have passed, and leaves the rest to later waits. check() each."""
        return list(_native.triggered_take(self._pair, self._of_sends, True, sys.maxsize))

    def next(self, timeout: float | None = None) -> Completion:
        """Waits for one."""
        found: list[Completion] = _wait("CompletionQueue.next", lambda: self.poll(1), timeout)
        return found[0]

    async def next_async(self, timeout: float | None = None) -> Completion:
        """The same, for asyncio."""
        found: list[Completion] = await _wait_async("CompletionQueue.next", lambda: self.poll(1), timeout)
        return found[0]


class List(Owner):
    """Operations to fire as one batch; len() counts them. Firing empties it, and a call that raises changes nothing."""

    def __init__(self) -> None:
        super().__init__(_native.triggered_create_list())
        self._pairs: set[QueuePair] = set()

    def __len__(self) -> int:
        return _native.triggered_length(self)

    def send(self, pair: QueuePair, work: Work | Iterable[Work]) -> Self:
        """Writes requests into the send queue, to start when this fires. Only inline bytes are read now."""
        _native.triggered_send(self, pair, tuple(work) if isinstance(work, Iterable) else (work,))
        self._pairs.add(pair)
        return self

    def wait(self, completions: CompletionQueue) -> Self:
        """Waits for the first completion that is neither polled nor claimed by another wait, even if it is an error."""
        if not isinstance(completions, CompletionQueue):
            raise TypeError(f"wait() takes a triggered QueuePair's sends or receives, not {type(completions).__name__}")
        _native.triggered_wait(self, completions._pair, completions._of_sends)
        self._pairs.add(completions._pair)
        return self

    def wait_value(
        self, memory: Memory, offset: int, condition: Condition | str, value: int, *, flush: bool = False
    ) -> Self:
        """Waits on a 32-bit word. With `flush`, the NIC's earlier writes to GPU memory are visible afterwards."""
        _native.triggered_wait_value(self, memory, offset, Condition.of(condition), value, flush)
        return self

    def write_value(self, memory: Memory, offset: int, value: int) -> Self:
        """Sets a 32-bit word."""
        _native.triggered_write_value(self, memory, offset, value)
        return self

    def copy(self, memory: Memory, offset: int, data: Buffer) -> Self:
        """Writes whole 32-bit words, up to 1024 bytes. They are read now."""
        _native.triggered_copy(self, memory, offset, data)
        return self

    def fence(self) -> Self:
        """Earlier writes reach the whole system before later ones."""
        _native.triggered_fence(self)
        return self

    def run(self, timeout: float | None = None) -> None:
        """Fires it on this thread. After a timeout the rest stays, to be run again or cleared."""
        _wait("List.run", lambda: _native.triggered_try_run(self), timeout)
        self._pairs.clear()

    async def run_async(self, timeout: float | None = None) -> None:
        """The same, for asyncio."""
        await _wait_async("List.run", lambda: _native.triggered_try_run(self), timeout)
        self._pairs.clear()

    def clear(self) -> None:
        """Takes back what has not been fired, as dropping the list does."""
        _native.triggered_clear(self)
        self._pairs.clear()


def _handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int):
        raise TypeError(f"from_cuda() takes a stream of torch or CuPy, or its handle, not {type(stream).__name__}")
    return handle


class Stream(Owner):
    """Runs lists and functions in order: a new CUDA stream if there is a GPU, and otherwise a host stream.

    `raw` is a CUDA stream's handle. Closing or dropping a host stream drops what has not run, so synchronize first.
    """

    def __init__(self) -> None:
        self._open(_native.triggered_host_stream() if why_no_cuda() else _native.triggered_cuda_stream(0))

    def _open(self, native: Owner, lender: object = None) -> Self:
        Owner.__init__(self, native)
        self._lender = lender
        self._pairs: set[QueuePair] = set()
        self._raised: list[BaseException] = []
        return self

    @classmethod
    def host(cls) -> Self:
        """A thread."""
        return cls.__new__(cls)._open(_native.triggered_host_stream())

    @classmethod
    def cuda(cls, gpu: int = 0) -> Self:
        """A new stream of that GPU."""
        return cls.__new__(cls)._open(_native.triggered_cuda_stream(gpu))

    @classmethod
    def from_cuda(cls, stream: object) -> Self:
        """A stream of torch or CuPy, anything with __cuda_stream__(), or a handle."""
        return cls.__new__(cls)._open(_native.triggered_borrow_stream(_handle_of(stream)), stream)

    def __del__(self) -> None:
        if getattr(self, "_lender", None) is not None:
            self.close()  # Before the lender is released.

    @property
    def is_cuda(self) -> bool:
        """Whether it is a CUDA stream."""
        return _native.triggered_is_cuda(self)

    def submit(self, operations: List) -> None:
        """Fires a list. Sends must fire in the order in which they were prepared."""
        _native.triggered_submit(self, operations)
        self._pairs |= operations._pairs
        operations._pairs.clear()

    def launch(self, function: Callable[[], object]) -> None:
        """Has the stream call a function, which must not use CUDA. synchronize() raises what it raised."""
        if not callable(function):
            raise TypeError(f"launch() takes a function, not {type(function).__name__}")
        raised = self._raised

        def call() -> bool:
            try:
                function()
            except BaseException as error:
                raised.append(error)
            return not raised

        _native.triggered_launch(self, call)

    def address_of(self, memory: Memory) -> int:
        """The address that this stream's kernels have for the memory."""
        return _native.triggered_address_of(self, memory)

    def _is_done(self, seconds: float) -> bool:
        pairs = set(self._pairs)
        try:
            done = _native.triggered_synchronize(self, seconds)
        except OSError:
            if self._raised:
                raise self._raised[0] from None
            raise
        # Another thread may have submitted more meanwhile.
        if done and _native.triggered_synchronize(self, 0):
            self._pairs -= pairs
        return done

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits until all that was submitted or launched has run."""
        deadline = deadline_after(timeout)
        _wait("Stream.synchronize", lambda: self._is_done(min(deadline - time.monotonic(), _LONGEST_BLOCK)), timeout)

    async def synchronize_async(self, timeout: float | None = None) -> None:
        """The same, for asyncio."""
        await _wait_async("Stream.synchronize", lambda: self._is_done(0), timeout)
