"""Every wait of the package.

The native module never waits for an event. A wait tries a call, and sleeps on the object's descriptor until it is
worth trying again. So sleeping is Python's own, which releases the GIL and runs signal handlers; and a wait that is
interrupted or cancelled has taken nothing.

One waiter can take the event that another sleeps for. So each has an alarm besides the descriptor, which rings when
another leaves, when another finds that something has happened, and when the object is closed.
"""

import bisect
import errno
import itertools
import math
import os
import select
import weakref
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from anyverbs._errors import InvalidArgumentError, TimedOutError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Event

T = TypeVar("T")
# None or False means "not yet". The result is never False.
Attempt = Callable[[], T | None]
# Clears the descriptor and asks for the next event. False means that something has happened since the last call.
Arm = Callable[[], bool | None]
# A task in a line: its rank, the number of its arrival, and what wakes it.
_Place: TypeAlias = "tuple[int, int, Event]"

_SPIN_SECONDS = 50e-6  # Several round trips, and about what a sleep and a wake-up cost.
_LONGEST_SLEEP_MS = 2**31 - 1

# By the id of a source, its waiters and how to ring the alarm of each.
_waiters: dict[int, dict[object, Callable[[], object]]] = {}
_lines: dict[tuple[int, str, object], "_Line"] = {}
os.register_at_fork(after_in_child=_waiters.clear)
os.register_at_fork(after_in_child=_lines.clear)


class Source(Protocol):
    def fileno(self) -> int: ...


def wake(source: object, but: object = None, waiters: Any = _waiters) -> None:
    """Has all that wait on `source` try again. It may be called at exit, after this module's names are gone."""
    for waiter, ring in waiters.get(id(source), {}).copy().items():
        if waiter is not but:
            ring()


def _enrol(source: Source, waiter: object, ring: Callable[[], object]) -> None:
    """The group lasts as long as the source, so that joining and leaving need no lock."""
    if id(source) not in _waiters:
        weakref.finalize(source, _waiters.pop, id(source), None).atexit = False  # type: ignore[misc]
    _waiters.setdefault(id(source), {})[waiter] = ring


def _leave(source: Source, waiter: object) -> None:
    _waiters.get(id(source), {}).pop(waiter, None)
    wake(source)


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    try:
        if timeout >= 0:
            return monotonic() + timeout
    except TypeError:
        raise TypeError(f"timeout must be a number of seconds, or None, not {type(timeout).__name__}") from None
    raise InvalidArgumentError(errno.EINVAL, "timeout", f"{timeout} is not a number of seconds from 0 up, or None")


def timed_out(call: str, timeout: float | None) -> TimedOutError:
    return TimedOutError(errno.ETIMEDOUT, call, f"it was not done within {timeout:g} s")


class _Alarm:
    """Whoever is about to ring it holds it too, so the descriptor is closed only with the last reference."""

    descriptor = -1

    def __init__(self) -> None:
        self.descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def ring(self) -> None:
        os.eventfd_write(self.descriptor, 1)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


def wait(call: str, source: Source, attempt: Attempt[T], timeout: float | None, arm: Arm | None = None) -> T:
    """With `arm`, the source is a data path, and is polled for a moment first."""
    deadline = deadline_after(timeout)
    if (result := attempt()) is not None and result is not False:
        return result
    if arm is not None:
        spin_end = min(monotonic() + _SPIN_SECONDS, deadline)
        while monotonic() < spin_end:
            if (result := attempt()) is not None and result is not False:
                return result
    if timeout == 0:
        raise timed_out(call, timeout)

    alarm, poller = _Alarm(), select.poll()
    try:
        _enrol(source, alarm, alarm.ring)
        poller.register(alarm.descriptor, select.POLLIN)
        poller.register(source.fileno(), select.POLLIN)
        while True:
            quiet = arm is None or arm() is not False
            if (result := attempt()) is not None and result is not False:
                return result
            if (left := deadline - monotonic()) <= 0:
                raise timed_out(call, timeout)
            if not quiet:
                wake(source, but=alarm)
            elif (alarm.descriptor, select.POLLIN) in poller.poll(min(left * 1000, _LONGEST_SLEEP_MS)):
                os.eventfd_read(alarm.descriptor)
    finally:
        _leave(source, alarm)
        del alarm  # A traceback would keep its descriptor open.


class _Line:
    """The tasks of one loop that wait in the same call on one source.

    They share a descriptor, and only the first is woken. So they are served in order, at a fixed cost each.
    """

    def __init__(self, call: str, source: Source, loop: "AbstractEventLoop") -> None:
        self._key, self._source, self._loop = (id(source), call, loop), source, loop
        self._places: list[_Place] = []
        self._arrivals = itertools.count()
        # A loop takes one reader for a descriptor, and must never be left with one that has been closed.
        self._descriptor = os.dup(source.fileno())
        try:
            loop.add_reader(self._descriptor, self._wake_first)
        except BaseException:
            os.close(self._descriptor)
            raise
        _enrol(source, self, self._ring)
        _lines[self._key] = self

    def join(self, rank: int, woken: "Event") -> _Place:
        place = rank, next(self._arrivals), woken
        bisect.insort(self._places, place)
        return place

    def is_first(self, place: _Place) -> bool:
        return self._places[0] is place

    def leave(self, place: _Place) -> None:
        if _lines.get(self._key) is not self:
            return  # This is a forked child, which shares the loop's selector with its parent.
        del self._places[bisect.bisect_left(self._places, place)]
        if self._places:
            with suppress(RuntimeError):  # The loop has been closed.
                self._wake_first()
            wake(self._source, but=self)
            return
        del _lines[self._key]
        self._loop.remove_reader(self._descriptor)
        os.close(self._descriptor)
        _leave(self._source, self)

    def _wake_first(self) -> None:
        if self._places:
            self._places[0][-1].set()

    def _ring(self) -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            self._loop.call_soon_threadsafe(self._wake_first)


async def wait_async(
    call: str,
    source: Source,
    attempt: Attempt[T],
    timeout: float | None,
    arm: Arm | None = None,
    rank: int | None = None,
) -> T:
    """Nothing is awaited between taking a result and returning it, so a cancellation loses none.

    Tasks take turns as they came. Those that compete for nothing have a `rank`, the order in which they can succeed.
    """
    import asyncio  # It would double the time to import the package.

    deadline, loop = deadline_after(timeout), asyncio.get_running_loop()
    line = _lines.get((id(source), call, loop))
    if (line is None or rank is not None) and (result := attempt()) is not None and result is not False:
        return result

    line, woken = line or _Line(call, source, loop), asyncio.Event()
    place, timer, expired = line.join(rank or 0, woken), None, False

    def expire() -> None:
        nonlocal expired
        expired = True
        woken.set()

    try:
        if deadline != math.inf:
            timer = loop.call_later(deadline - monotonic(), expire)
        while True:
            woken.clear()
            first = line.is_first(place)
            quiet = not first or arm is None or arm() is not False
            if (first or rank is not None) and (result := attempt()) is not None and result is not False:
                return result
            if expired or timeout == 0:
                raise timed_out(call, timeout)
            if not quiet:
                wake(source, but=line)
            await (woken.wait() if quiet else asyncio.sleep(0))
    finally:
        if timer is not None:
            timer.cancel()
        line.leave(place)
