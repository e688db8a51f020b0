"""The exceptions. Each is also the built-in exception that a caller would expect."""

import errno
import os
from typing import Any

from anyverbs._enums import Status

_NAMES = {**errno.errorcode, errno.EOPNOTSUPP: "EOPNOTSUPP"}


class Error(OSError):
    """The base of all errors of anyverbs."""

    call: str
    """The C function, or the part of this API, that failed."""
    cause: str
    """Why, and what to do about it. Empty where hardware gave only an errno."""
    posted: int = 0
    """After a refused post(), how many of its requests were accepted first."""

    def __init__(self, number: int, call: str, cause: str = "") -> None:
        super().__init__(number, os.strerror(number))
        self.call, self.cause = call, cause

    def _summary(self) -> str:
        return f"{self.strerror} ({_NAMES.get(self.errno or 0, self.errno)})"

    def __str__(self) -> str:
        return ": ".join(part for part in (self.call, self._summary(), self.cause) if part)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.errno, self.call, self.cause), self.__dict__


class InvalidArgumentError(Error, ValueError):
    """A value is wrong, out of range, or beyond a limit of the device."""


class ClosedError(Error, ValueError):
    """The object has been closed."""


class UnusableBufferError(Error, BufferError):
    """The memory is strided, is read-only but would be written, or is out of the device's reach."""


class UnsupportedError(Error):
    """There is no such device, or it lacks what was asked for."""


class ResourceError(Error):
    """A queue is full, or memory, descriptors or objects of the device have run out."""


class TimedOutError(Error, TimeoutError):
    """The time of a wait ran out."""


class RefusedError(Error, ConnectionRefusedError):
    """Nobody listens there, or the peer rejected the request."""


class DisconnectedError(Error, ConnectionError):
    """The connection has ended. The errno is EPIPE if a side closed it, and ECONNRESET if the peer went away."""


class WorkError(Error):
    """A request failed after it was posted."""

    status: Status = Status.GENERAL_ERROR
    """How it failed."""
    id: Any = None
    """The id that the request or the batch was given."""

    def _summary(self) -> str:
        return self.status.name if self.id is None else f"{self.status.name} for id {self.id!r}"


_KINDS: dict[int, type[Error]] = {
    **dict.fromkeys([errno.EINVAL, errno.ERANGE, errno.EMSGSIZE, errno.EBADMSG], InvalidArgumentError),
    **dict.fromkeys([errno.EDESTADDRREQ, errno.EISCONN], InvalidArgumentError),
    **dict.fromkeys([errno.EOPNOTSUPP, errno.ENODEV, errno.ENOSYS], UnsupportedError),
    **dict.fromkeys([errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC], ResourceError),
    **dict.fromkeys([errno.EPIPE, errno.ECONNRESET], DisconnectedError),
    errno.EBADF: ClosedError,
    errno.EFAULT: UnusableBufferError,
    errno.ETIMEDOUT: TimedOutError,
    errno.ECONNREFUSED: RefusedError,
}

for _kind in {Error, WorkError, *_KINDS.values()}:
    _kind.__module__ = "anyverbs"


def make_error(number: int, call: bytes, cause: bytes, status: int) -> Error:
    """The exception for an Error of the C++ API."""
    texts = call.decode(errors="backslashreplace"), cause.decode(errors="backslashreplace")
    if status == Status.SUCCESS:
        return _KINDS.get(number, Error)(number, *texts)
    error = WorkError(number, *texts)
    error.status = Status(status)
    return error
