"""A connectionless endpoint, in which one call is one work request: SRD on EFA, DC on mlx5, or UD anywhere."""

import errno
from dataclasses import dataclass
from ipaddress import IPv6Address
from typing import Any, NamedTuple, Self

from anyverbs import _native
from anyverbs._addresses import Path
from anyverbs._attributes import Hex, convert
from anyverbs._buffers import Buffer
from anyverbs._devices import ProtectionDomain
from anyverbs._enums import Choice, Status, Transport
from anyverbs._errors import WorkError
from anyverbs._memory import Local, MemoryRegion
from anyverbs._native import Owner, RemoteBuffer, Slice
from anyverbs._owners import fields_of
from anyverbs._waiting import wait, wait_async

_DEFAULTS = _native.endpoint_defaults()


class EndpointType(Choice):
    """Whether an Endpoint may lose messages."""

    RELIABLE = 0
    """SRD on EFA and DC on mlx5. Messages arrive in no promised order."""
    DATAGRAM = 1
    """UD on any device. Messages may be lost, and there are no reads or writes."""


class OperationKind(Choice):
    """The kind of operation that an EndpointEvent reports."""

    READ = 0x104
    WRITE = 0x204
    RECEIVE = 0x402
    SEND = 0x802
    REMOTE_WRITE = 0x2004
    """A peer's write with an immediate."""


@dataclass(frozen=True)
class EndpointAddress:
    """All that a peer needs to reach an endpoint. Pickle it, or take bytes() of it."""

    transport: Transport
    gid: IPv6Address
    lid: int
    number: int
    write_number: int
    key: int
    names_senders: bool

    def __bytes__(self) -> bytes:
        return _native.serialize_endpoint_address(fields_of(self, EndpointAddress, "address"))

    def __str__(self) -> str:
        return _native.print_endpoint_address(fields_of(self, EndpointAddress, "address"))

    @staticmethod
    def from_bytes(data: bytes | bytearray | memoryview) -> "EndpointAddress":
        """The inverse of bytes(), which gives the same 32 bytes on every machine."""
        return _make_address(_native.parse_endpoint_address(memoryview(data).tobytes()))


def _make_address(found: dict[str, Any]) -> EndpointAddress:
    kinds = {"transport": Transport, "gid": IPv6Address, "number": Hex, "key": Hex, "names_senders": bool}
    return EndpointAddress(**convert(found, **kinds))


@dataclass(frozen=True)
class EndpointLimits:
    """Sizes are in bytes. A read or write that the endpoint lacks has the limit 0."""

    transport: Transport
    max_message: int
    max_read: int
    max_write: int
    max_inline: int
    max_depth: int
    max_receive_depth: int
    max_receive_pieces: int
    rnr_retries: bool


class EndpointEvent(NamedTuple):
    """The end of an operation. `peer` is its destination, or its sender if known. `cause` tells of a failure."""

    id: Any
    kind: OperationKind
    peer: int | None
    length: int
    immediate: int | None
    status: Status
    vendor_status: int
    cause: str

    @property
    def ok(self) -> bool:
        """Whether it succeeded."""
        return self.status == Status.SUCCESS

    def check(self) -> Self:
        """Returns it, or raises WorkError if it failed."""
        if self.ok:
            return self
        error = WorkError(errno.EIO, "Endpoint", self.cause)
        error.status, error.id = self.status, self.id
        raise error


class AddressTable(Owner):
    """The peers of one or more endpoints. A peer is its place here, and table[peer] is its address."""

    def __init__(
        self, domain: ProtectionDomain, type: EndpointType | str = EndpointType.RELIABLE, path: Path | None = None
    ) -> None:
        options = {"path": fields_of(path or Path(), Path, "path")}
        super().__init__(_native.create_address_table(domain, EndpointType.of(type), options))

    def insert(self, address: EndpointAddress) -> int:
        """Takes the lowest free place, and sends nothing. An address that is there already keeps its place."""
        return _native.insert_peer(self, fields_of(address, EndpointAddress, "address"))

    def remove(self, peer: int) -> None:
        """Frees a place. Operations that are under way to it still end, perhaps as failures."""
        _native.remove_peer(self, peer)

    def __getitem__(self, peer: int) -> EndpointAddress:
        return _make_address(_native.address_of_peer(self, peer))

    __iter__ = None  # Places may be free, so counting up from 0 would not do.

    def __len__(self) -> int:
        return _native.count_peers(self)

    def _details(self) -> str:
        return f"peers={len(self)}"


class Endpoint(Owner):
    """Reaches the peers of an AddressTable without connecting to them. It has its table's domain, type and path.

    Starting an operation never waits: False means that there is no room, so poll and try again. What was started ends
    exactly once, and keeps its memory alive until then. `id` comes back in its event; with `silent`, only a failure
    gives one. `more` holds it back, for one doorbell with the next that lacks this.
    """

    def __init__(
        self,
        peers: AddressTable,
        *,
        send_depth: int = _DEFAULTS["send_depth"],
        receive_depth: int = _DEFAULTS["receive_depth"],
        rnr_retries: int = _DEFAULTS["rnr_retries"],
        names_senders: bool = True,
        initiators: int = _DEFAULTS["initiators"],
        writes_take_receives: bool = False,
    ) -> None:
        options = locals() | {"names_senders": bool(names_senders), "writes_take_receives": bool(writes_take_receives)}
        super().__init__(_native.create_endpoint(peers, options))

    @property
    def address(self) -> EndpointAddress:
        """What peers put in their tables."""
        return _make_address(_native.endpoint_address(self))

    @property
    def limits(self) -> EndpointLimits:
        """What its device allows."""
        found = _native.endpoint_limits(self)
        return EndpointLimits(**convert(found, transport=Transport, rnr_retries=bool))

    def send(
        self,
        peer: int,
        source: Local = None,
        *,
        id: Any = None,
        immediate: int | None = None,
        silent: bool = False,
        more: bool = False,
    ) -> bool:
        """Sends up to two pieces of registered memory as one message."""
        return _native.post_operation(self, OperationKind.SEND, peer, source, None, id, immediate, silent, more)

    def inject(self, peer: int, message: Buffer, *, immediate: int | None = None) -> bool:
        """Sends a copy of any buffer of up to limits.max_inline bytes, silently."""
        return _native.inject(self, peer, message, immediate)

    def receive(self, into: Local = None, *, id: Any = None, more: bool = False) -> bool:
        """Offers memory for one message from any peer."""
        return _native.post_operation(self, OperationKind.RECEIVE, 0, into, None, id, None, False, more)

    def write(
        self,
        peer: int,
        source: MemoryRegion | Slice,
        target: RemoteBuffer,
        *,
        id: Any = None,
        immediate: int | None = None,
        silent: bool = False,
        more: bool = False,
    ) -> bool:
        """Copies all of `source` to the start of `target`. With an immediate, the peer gets an event."""
        return _native.post_operation(self, OperationKind.WRITE, peer, source, target, id, immediate, silent, more)

    def read(
        self,
        peer: int,
        into: MemoryRegion | Slice,
        source: RemoteBuffer,
        *,
        id: Any = None,
        silent: bool = False,
        more: bool = False,
    ) -> bool:
        """Fills all of `into` from the start of `source`."""
        return _native.post_operation(self, OperationKind.READ, peer, into, source, id, None, silent, more)

    def flush(self) -> None:
        """Hands the device all that `more` holds back."""
        _native.flush_endpoint(self)

    def poll(self, limit: int = 64) -> list[EndpointEvent]:
        """Takes the events that are there. A failure is returned like any other: call its check()."""
        return [
            EndpointEvent(id, OperationKind(kind), peer, length, immediate, Status(status), vendor_status, cause)
            for id, kind, peer, length, immediate, status, vendor_status, cause in _native.poll_endpoint(self, limit)
        ]

    def next(self, timeout: float | None = None) -> EndpointEvent:
        """Waits for one event."""
        return wait("Endpoint.next", self, self._try_next, timeout, self.arm)

    async def next_async(self, timeout: float | None = None) -> EndpointEvent:
        """next(), for asyncio."""
        return await wait_async("Endpoint.next", self, self._try_next, timeout, self.arm)

    def arm(self) -> None:
        """In your own event loop: arm, poll, and only then sleep on fileno()."""
        _native.arm_endpoint(self)

    def fileno(self) -> int:
        """The descriptor to sleep on after arm()."""
        return _native.endpoint_descriptor(self)

    def count(self, kind: OperationKind | str) -> tuple[int, int]:
        """How many operations of a kind polling has seen succeed, and fail. Silent ones count too."""
        succeeded, failed = _native.count_operations(self, OperationKind.of(kind))
        return succeeded, failed

    def _try_next(self) -> EndpointEvent | None:
        events = self.poll(1)
        return events[0] if events else None

    def _details(self) -> str:
        return str(self.address)
