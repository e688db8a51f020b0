"""Every wait of the package.

The native module never waits long for an event. A wait tries a call, and sleeps on the object's descriptor until it is
worth trying again. So sleeping is Python's own, which releases the GIL and runs signal handlers; and a wait that is
interrupted or cancelled has taken nothing.

One waiter can take the event that another sleeps for. So each has an alarm besides the descriptor, which rings when
another leaves, when another finds that something has happened, and when the object is closed.
"""

import bisect
import errno
import math
import os
import select
import types
import weakref
from collections.abc import Callable, Generator
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from anyverbs._errors import Error, InvalidArgumentError, TimedOutError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")
# None or False means "not yet". The result is never False.
Attempt = Callable[[], T | None]
# Clears the descriptor and asks for the next event. False means that something has happened since the last call.
Arm = Callable[[], bool | None]
# A task in a line: its rank, the number of its arrival, and the future that it sleeps on.
_Place: TypeAlias = list[Any]
# Of a line: the id of its source, the call and the loop.
_Key: TypeAlias = tuple[int, str, object]

_SPIN_SECONDS = 50e-6  # Several round trips, and about what a sleep and a wake-up cost.
_RAREST_SPIN = 1024  # In waits.
_LONGEST_SLEEP_MS = 2**31 - 1

# By the id of a source, its waiters and how to ring the alarm of each.
_waiters: dict[int, dict[object, Callable[[], object]]] = {}
_lines: dict[_Key, "_Line"] = {}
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


def deadline_after(timeout: float | None, name: str = "timeout") -> float:
    if timeout is None:
        return math.inf
    try:
        if timeout >= 0:
            return monotonic() + timeout
    except TypeError:
        raise TypeError(f"{name} must be a number of seconds, or None, not {type(timeout).__name__}") from None
    raise InvalidArgumentError(errno.EINVAL, name, f"{timeout} is not a number of seconds from 0 up, or None")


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


class _Watch:
    """A loop's reader for a source. The loop holds it, so it also ends when the loop is closed.

    A loop takes one reader for a descriptor, and must never be left with one that has been closed. So it has its own.
    """

    descriptor = -1

    def __init__(self, line: "_Line", source: Source) -> None:
        self._line = line
        self.descriptor = os.dup(source.fileno())

    def __call__(self) -> None:
        self._line.on_readable()

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)
            self._line.on_unwatched(self.descriptor)


class _Line:
    """The tasks of one loop that wait in the same call on one source.

    They share a reader, and only the first is woken. So they are served in order, at a fixed cost each. The reader
    stays for the next wait, until it is called for nobody.
    """

    def __init__(self, key: _Key, loop: "AbstractEventLoop") -> None:
        self._key, self._loop, self._descriptor, self._arrivals = key, loop, -1, 0
        self._arm: Arm | None = None
        self.places: list[_Place] = []
        self.sleeps = 0  # How many waits in a row have had to.
        _lines[key] = self

    def join(self, rank: int) -> _Place:
        self._arrivals += 1
        self.expects_more = True  # Until a wait ends without a result.
        place: _Place = [rank, self._arrivals, None]
        bisect.insort(self.places, place)
        return place

    def watch(self, source: Source, arm: Arm | None) -> None:
        self._arm = arm
        if self._descriptor >= 0:
            return
        watch = _Watch(self, source)
        self._loop.add_reader(watch.descriptor, watch)
        self._descriptor, self._source = watch.descriptor, weakref.ref(source, lambda _: self._drop())
        _enrol(source, self, self._ring)

    def leave(self, place: _Place, source: Source) -> None:
        if _lines.get(self._key) is not self:
            return  # This is a forked child, which shares the loop's selector with its parent.
        del self.places[bisect.bisect_left(self.places, place)]
        if self.places:
            with suppress(RuntimeError):  # The loop has been closed.
                self._wake_first()
        else:
            self._arm = None  # It holds the source.
            if self._descriptor < 0:
                del _lines[self._key]
            elif not self.expects_more:
                self._serve()
        if len(_waiters.get(self._key[0], ())) > (self._descriptor >= 0):
            wake(source, but=self)

    def on_readable(self) -> None:
        """Clearing the descriptor here spares a second call, before the task has run."""
        if self.places and self._arm is not None:
            with suppress(Error):  # The task finds that out too.
                if self._arm() is False and len(_waiters.get(self._key[0], ())) > 1:
                    wake(self._source(), but=self)
        self._serve()

    def on_unwatched(self, descriptor: int) -> None:
        if descriptor == self._descriptor:
            self._forget_reader()

    def _serve(self) -> None:
        if self.places:
            self._wake_first()
        elif self._descriptor >= 0:
            self._loop.remove_reader(self._forget_reader())

    def _forget_reader(self) -> int:
        descriptor, self._descriptor = self._descriptor, -1
        _waiters.get(self._key[0], {}).pop(self, None)
        if not self.places and _lines.get(self._key) is self:
            del _lines[self._key]
        return descriptor

    def _wake_first(self) -> None:
        _wake_place(self.places[0])

    def _ring(self) -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            self._loop.call_soon_threadsafe(self._serve)

    def _drop(self) -> None:
        """The source has gone, and another may get its id."""
        if _lines.get(self._key) is self:
            del _lines[self._key]
            self._ring()


def _wake_place(place: _Place) -> None:
    if place[2] is not None and not place[2].done():
        place[2].set_result(None)


@types.coroutine
def _give_way() -> Generator[None, None, None]:
    yield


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
    key = id(source), call, loop
    line = _lines.get(key)
    if (
        (line is None or not line.places or rank is not None)
        and (result := attempt()) is not None
        and result is not False
    ):
        return result

    line = line or _Line(key, loop)
    place, timer, expired = line.join(rank or 0), None, timeout == 0
    try:
        # A few turns of the loop cost less than sleeping, as long as they are usually enough.
        if arm is not None and not expired and (line.sleeps.bit_count() <= 1 or line.sleeps % _RAREST_SPIN == 0):
            start = monotonic()
            while line.places[0] is place:
                os.sched_yield()  # The peer may need this core.
                await _give_way()
                if line.places[0] is place and (result := attempt()) is not None and result is not False:
                    line.sleeps = 0 if monotonic() - start < 4 * _SPIN_SECONDS else line.sleeps + 1
                    if line.sleeps:  # Others want this core. The reader keeps the line, and with it that count.
                        with suppress(OSError):
                            line.watch(source, arm)
                    return result
                if monotonic() - start >= _SPIN_SECONDS:
                    break
        line.sleeps += 1

        def expire() -> None:
            nonlocal expired
            expired = True
            _wake_place(place)

        if deadline != math.inf:
            timer = loop.call_later(deadline - monotonic(), expire)
        while True:
            line.watch(source, arm)
            first = line.places[0] is place
            quiet = not first or arm is None or arm() is not False
            if not quiet:
                if len(_waiters.get(key[0], ())) > 1:
                    wake(source, but=line)
                if (result := attempt()) is not None and result is not False:
                    return result
                quiet = arm is None or arm() is not False
            if (first or rank is not None) and (result := attempt()) is not None and result is not False:
                return result
            if expired:
                raise timed_out(call, timeout)
            if quiet:
                place[2] = loop.create_future()
                await place[2]
            else:
                wake(source, but=line)
                await _give_way()
            if (
                (line.places[0] is place or rank is not None)
                and (result := attempt()) is not None
                and result is not False
            ):
                return result
    except BaseException:
        line.expects_more = False
        raise
    finally:
        if timer is not None:
            timer.cancel()
        line.leave(place, source)
