"""The arguments of a connection's writes and reads, and the handle that starting one gives."""

import errno
from collections.abc import Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias, TypedDict

from anyverbs import _native
from anyverbs._buffers import Buffer
from anyverbs._errors import InvalidArgumentError
from anyverbs._memory import MemoryRegion
from anyverbs._native import RemoteBuffer, Slice
from anyverbs._sizes import Size, in_bytes
from anyverbs._tensors import RemoteTensors, Tensors

if TYPE_CHECKING:
    from anyverbs._connection import Connection

Here: TypeAlias = (
    MemoryRegion | Slice | Tensors | Mapping[str, Buffer] | Iterable[tuple[MemoryRegion | Slice, RemoteBuffer]]
)
There: TypeAlias = RemoteBuffer | RemoteTensors | None


class BatchOptions(TypedDict, total=False):
    names: Iterable[str] | None
    pages: Iterable[SupportsIndex] | None
    remote_pages: Iterable[SupportsIndex] | None
    page_size: Size | None
    notify: Buffer | RemoteBuffer | RemoteTensors | None
    id: object


class Transfer(int):
    """The ticket of an operation that has been started. It can be waited for, or awaited."""

    _connection: "Connection"

    def wait(self, timeout: float | None = None) -> None:
        """Waits until it has finished. After a timeout it goes on."""
        self._connection.wait(self, timeout)

    async def wait_async(self, timeout: float | None = None) -> None:
        """wait(), for asyncio. So does `await transfer`."""
        await self._connection.wait_async(self, timeout)

    def __await__(self) -> Generator[Any, None, None]:
        return self._connection.wait_async(self).__await__()

    @property
    def done(self) -> bool:
        """Whether it has finished. It raises what wait() would."""
        return self._connection._has_finished(self)

    # Each connection numbers its own from 1, and asyncio.gather() awaits only one of those that are equal.
    def __eq__(self, other: object) -> bool:
        if isinstance(other, Transfer) and other._connection is not self._connection:
            return False
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__
    __str__ = int.__repr__

    def __repr__(self) -> str:
        return f"<Transfer {int(self)} of {self._connection!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def transfer_of(connection: "Connection", ticket: int) -> Transfer:
    transfer = Transfer(ticket)
    transfer._connection = connection
    return transfer


def as_buffer(message: Any) -> Any:
    if isinstance(message, Tensors):
        raise TypeError("Tensors are not a message. Send their remote(), or write them")
    return bytes(message) if isinstance(message, RemoteBuffer | RemoteTensors) else message


def start_batch(connection: "Connection", writes: bool, local: Any, remote: Any, options: BatchOptions) -> int:
    if not options and isinstance(local, MemoryRegion | Slice):
        return _native.start_batch(connection, writes, local, remote, {})
    ours, theirs = ("source", "target") if writes else ("into", "source")
    given = _convert(options)
    if isinstance(local, Tensors | Mapping):
        if not isinstance(remote, RemoteTensors):
            raise TypeError(
                f"{theirs} must be a RemoteTensors if {ours} has tensors, not {type(remote).__name__}. "
                "The peer's Tensors.remote() gives one"
            )
        if not isinstance(local, Tensors):
            names = given.get("names", local)
            local = Tensors(connection.domain, {name: local[name] for name in names if name in local})
        return _native.start_batch(connection, writes, local, bytes(remote), {**given, "_tensors": True})
    if "names" in given:
        raise InvalidArgumentError(errno.EINVAL, "names", f"it chooses among tensors, and {ours} has none")
    if remote is None and isinstance(local, Iterable) and not isinstance(local, MemoryRegion | Slice | str | bytes):
        if "pages" in given:
            raise InvalidArgumentError(
                errno.EINVAL, "pages", "a list of pieces has none. Give one region and one buffer"
            )
        local = list(local)
    elif "pages" in given and "page_size" not in given:
        raise InvalidArgumentError(errno.EINVAL, "page_size", "the pages of a region need it. Give their size in bytes")
    return _native.start_batch(connection, writes, local, remote, given)


def _convert(options: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out those that are None."""
    if unknown := options.keys() - BatchOptions.__annotations__.keys():
        raise TypeError(f"there is no option {min(unknown)}. There are {', '.join(BatchOptions.__annotations__)}")
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() & {"names", "pages", "remote_pages"}:
        given[name] = _listed(given[name], name)
    if not all(isinstance(name, str) for name in given.get("names", ())):
        raise TypeError("each of names must be a str")
    if "pages" not in given and (idle := given.keys() & {"remote_pages", "page_size"}):
        raise InvalidArgumentError(errno.EINVAL, min(idle), "it means nothing without pages. Give those too")
    if "page_size" in given:
        given["page_size"] = in_bytes(given["page_size"], "page_size")
    if "notify" in given:
        if isinstance(given["notify"], str | int):
            raise TypeError(f"notify must be bytes or another buffer, not {type(given['notify']).__name__}. Encode it")
        given["notify"] = as_buffer(given["notify"])
    return given


def _listed(values: Any, name: str) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, not {type(values).__name__}")
    listed = values.tolist() if hasattr(values, "tolist") else list(values)
    if not isinstance(listed, list) or (listed and isinstance(listed[0], bool)):
        raise TypeError(f"{name} must be a list of numbers or names, not a single one or a mask")
    return listed
