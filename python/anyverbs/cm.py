"""The RDMA connection manager: queue pairs that find each other by IP address and port."""

import errno
from dataclasses import dataclass, field
from typing import Any, TypedDict, Unpack

from anyverbs import _native
from anyverbs._addresses import AddressHandle, Route, make_route
from anyverbs._buffers import Buffer
from anyverbs._completions import CompletionQueue
from anyverbs._devices import Device, ProtectionDomain
from anyverbs._enums import Access, Choice, Report, State
from anyverbs._errors import Error, InvalidArgumentError
from anyverbs._hosts import SocketAddress, look_up, look_up_async
from anyverbs._memory import MemoryRegion
from anyverbs._native import Owner, Receive, Work
from anyverbs._owners import adopt, find, remember
from anyverbs._queue_pairs import DEFAULTS, MASK_BITS, QueuePair, SharedReceiveQueue, name_attributes
from anyverbs._waiting import deadline_after, wait, wait_async, wake

__all__ = ["Event", "EventChannel", "EventType", "Id", "Parameters", "PortSpace", "devices"]


class PortSpace(Choice):
    """The set of port numbers that an Id uses, which also chooses its transport, as in rdma_port_space."""

    IPOIB = 0x0002
    """UD that shares the multicast groups of IP over InfiniBand."""
    TCP = 0x0106
    """Connections over RC. Despite the name, no TCP is used."""
    UDP = 0x0111
    """Datagrams over UD."""
    IB = 0x013F
    """InfiniBand's own service numbers."""


class EventType(Report):
    """What an Event reports, as in rdma_cm_event_type."""

    ADDRESS_RESOLVED = 0
    """A local device that reaches the peer's IP address has been found."""
    ADDRESS_ERROR = 1
    """The peer's IP address could not be resolved."""
    ROUTE_RESOLVED = 2
    """A path to the peer has been found, so the id can connect."""
    ROUTE_ERROR = 3
    """No path to the peer was found."""
    CONNECT_REQUEST = 4
    """A peer asks a listener for a connection."""
    CONNECT_RESPONSE = 5
    """The peer has accepted an id that has no queue pair of its own."""
    CONNECT_ERROR = 6
    """Setting up the connection has failed."""
    UNREACHABLE = 7
    """The peer did not answer."""
    REJECTED = 8
    """The peer rejected the request, or nobody listens there."""
    ESTABLISHED = 9
    """The connection is ready. For UD, the peer's queue pair has been found."""
    DISCONNECTED = 10
    """The connection has ended."""
    DEVICE_REMOVAL = 11
    """The id's device has gone. Close the id."""
    MULTICAST_JOIN = 12
    """The id has joined a multicast group."""
    MULTICAST_ERROR = 13
    """The id could not join a multicast group, or has lost it."""
    ADDRESS_CHANGE = 14
    """The id's network interface has a new hardware address."""
    TIMEWAIT_EXIT = 15
    """No packet of the ended connection can still arrive, so its queue pair may be used again."""


class Parameters(TypedDict, total=False):
    """The keywords of Id.connect() and Id.accept().

    private_data: at most 56 bytes to connect and 196 to accept; for UD, 180 and 136. It may arrive padded with zeros.
    responder_resources, initiator_depth: reads and atomics in flight towards us and from us. By default the most.
    retries, rnr_retries: by default 7, which for the second is for ever.
    queue_pair: the number of an external queue pair, for an id that has none of its own.
    """

    private_data: Buffer
    responder_resources: int
    initiator_depth: int
    retries: int
    rnr_retries: int
    queue_pair: int


def _checked(parameters: Parameters) -> dict[str, Any]:
    if unknown := parameters.keys() - Parameters.__optional_keys__:
        known = ", ".join(Parameters.__annotations__)
        raise TypeError(f"there is no parameter {', '.join(sorted(unknown))}. There are {known}")
    return {"private_data": b"", **parameters}


@dataclass(frozen=True)
class Event:
    """An event, already acknowledged.

    status: a negative errno, or for REJECTED the transport's reason.
    id: the id that it is about, if that is still open; for a request, the listener.
    request: the new id of a CONNECT_REQUEST. To drop it rejects the request.
    private_data, responder_resources, initiator_depth, queue_pair: the peer's parameters.
    route, number, key: for UD, after ESTABLISHED or MULTICAST_JOIN, where to send.
    """

    type: EventType
    status: int
    id: "Id | None"
    request: "Id | None"
    private_data: bytes = field(repr=False)
    responder_resources: int = field(repr=False)
    initiator_depth: int = field(repr=False)
    queue_pair: int = field(repr=False)
    route: Route = field(repr=False)
    number: int = field(repr=False)
    key: int = field(repr=False)
    _error: Error | None = field(default=None, repr=False)

    def check(self) -> "Event":
        """Returns itself, or raises if it reports a failure: RefusedError for REJECTED."""
        if self._error is not None:
            raise self._error
        return self

    def destination(self, domain: ProtectionDomain) -> AddressHandle:
        """The destination to pass as `to` in UD work."""
        return AddressHandle.from_route(domain, self.route, self.number, self.key)


def _make_event(found: dict[str, Any]) -> Event:
    request = remember(adopt(Id, found["request"])) if "request" in found else None
    named = {"type": EventType(found["type"]), "id": find(found["id"]), "route": make_route(found["route"])}
    return Event(**(found | named | {"request": request}))


def _try_next_event(source: Owner) -> Event | None:
    found = _native.next_event(source)
    return None if found is None else _make_event(found)


def devices() -> list[Device]:
    """The open devices that ids use. Objects for an id must be made on these, not on a Device() of your own."""
    return [adopt(Device, device) for device in _native.cm_devices()]


class EventChannel(Owner):
    """Where the events of event-driven ids arrive."""

    def __init__(self) -> None:
        super().__init__(_native.open_event_channel())

    def next_event(self, timeout: float | None = None) -> Event:
        """Waits for an event."""
        return wait("EventChannel.next_event", self, lambda: _try_next_event(self), timeout)

    async def next_event_async(self, timeout: float | None = None) -> Event:
        """next_event(), for asyncio."""
        return await wait_async("EventChannel.next_event", self, lambda: _try_next_event(self), timeout)

    def fileno(self) -> int:
        """A descriptor that is readable while an event waits."""
        return _native.descriptor(self)


class Id(Owner):
    """One end of a connection, or a listener.

    With a channel it is event-driven: each step starts, returns, and ends with an event there. Without one, each step
    waits and raises if it fails. After a timeout, Ctrl-C or a cancellation the step goes on, and finish() waits for it.
    """

    _synchronous = False
    _parts: tuple[Owner, ...] = ()  # What it has made, to close with it.
    _queues: tuple[QueuePair, CompletionQueue, CompletionQueue] | None = None
    _shared_receives: SharedReceiveQueue | None = None

    def __init__(
        self,
        channel: EventChannel | None = None,
        *,
        port_space: PortSpace | str = PortSpace.TCP,
        reuse_address: bool = False,
        type_of_service: int | None = None,
        ack_timeout: int | None = None,
    ) -> None:
        super().__init__(_native.create_id(channel, PortSpace.of(port_space)))
        self._synchronous = channel is None
        options = {"reuse_address": bool(reuse_address), "type_of_service": type_of_service, "ack_timeout": ack_timeout}
        _native.configure_id(remember(self), options)

    def close(self) -> None:
        """Ends it, with the queue pair and the completion queues that it made."""
        self._close_parts()
        super().close()

    def bind(self, host: str = "", port: int = 0) -> None:
        """Takes a local address. An empty host is every IPv4 address, and port 0 is any free port."""
        _native.bind(self, look_up(host), port)

    def listen(self, backlog: int = 128) -> None:
        """Starts to take requests."""
        _native.listen_on_id(self, backlog)

    def next_request(self, timeout: float | None = None) -> "Id":
        """Waits for a request to a synchronous listener, and returns a new id whose last_event is that request."""
        return wait("Id.next_request", self, self._try_next_request, timeout)

    async def next_request_async(self, timeout: float | None = None) -> "Id":
        """next_request(), for asyncio."""
        return await wait_async("Id.next_request", self, self._try_next_request, timeout)

    def accept(self, *, timeout: float | None = None, **parameters: Unpack[Parameters]) -> None:
        """Accepts the request that made this id."""
        self._step(timeout, _native.accept_id, _checked(parameters))

    async def accept_async(self, *, timeout: float | None = None, **parameters: Unpack[Parameters]) -> None:
        """accept(), for asyncio."""
        await self._step_async(timeout, _native.accept_id, _checked(parameters))

    def reject(self, private_data: Buffer = b"") -> None:
        """Rejects the request that made this id."""
        _native.reject(self, private_data)

    def resolve_address(self, host: str, port: int, timeout: float | None = None) -> None:
        """Finds the device that leads to a peer. An empty host is this machine. bind() first to choose the source."""
        self._step(timeout, _native.resolve_address, look_up(host), port)

    async def resolve_address_async(self, host: str, port: int, timeout: float | None = None) -> None:
        """resolve_address(), for asyncio."""
        await self._step_async(timeout, _native.resolve_address, await look_up_async(host), port)

    def resolve_route(self, timeout: float | None = None) -> None:
        """Finds the path to the peer, after resolve_address()."""
        self._step(timeout, _native.resolve_route)

    async def resolve_route_async(self, timeout: float | None = None) -> None:
        """resolve_route(), for asyncio."""
        await self._step_async(timeout, _native.resolve_route)

    def connect(self, *, timeout: float | None = None, **parameters: Unpack[Parameters]) -> None:
        """Connects, after resolve_route(). For UD it looks the peer up: see Event.destination()."""
        self._step(timeout, _native.connect_id, _checked(parameters))

    async def connect_async(self, *, timeout: float | None = None, **parameters: Unpack[Parameters]) -> None:
        """connect(), for asyncio."""
        await self._step_async(timeout, _native.connect_id, _checked(parameters))

    def disconnect(self) -> None:
        """Flushes its own queue pair and tells the peer, who must disconnect too. It does not wait."""
        _native.disconnect(self)

    def join_multicast(self, group: str, *, send_only: bool = False, timeout: float | None = None) -> None:
        """Joins a UD multicast group. Its own queue pair is attached to the group unless `send_only`."""
        self._step(timeout, _native.join_multicast, look_up(group), send_only)

    async def join_multicast_async(self, group: str, *, send_only: bool = False, timeout: float | None = None) -> None:
        """join_multicast(), for asyncio."""
        await self._step_async(timeout, _native.join_multicast, await look_up_async(group), send_only)

    def leave_multicast(self, group: str) -> None:
        """Leaves a group, and detaches its own queue pair."""
        _native.leave_multicast(self, look_up(group))

    def finish(self, timeout: float | None = None) -> None:
        """Waits for the step that a synchronous id has under way, and raises if it failed."""
        wait("Id.finish", self, lambda: _native.try_finish(self), timeout)

    async def finish_async(self, timeout: float | None = None) -> None:
        """finish(), for asyncio."""
        await wait_async("Id.finish", self, lambda: _native.try_finish(self), timeout)

    @property
    def last_event(self) -> Event:
        """The event that ended the latest step: it has the peer's private data, or where to send datagrams."""
        return _make_event(_native.last_event(self))

    def next_event(self, timeout: float | None = None) -> Event:
        """Waits for an event of a synchronous id that no step waits for, such as DISCONNECTED."""
        return wait("Id.next_event", self, lambda: _try_next_event(self), timeout)

    async def next_event_async(self, timeout: float | None = None) -> Event:
        """next_event(), for asyncio."""
        return await wait_async("Id.next_event", self, lambda: _try_next_event(self), timeout)

    def fileno(self) -> int:
        """The descriptor of its channel, which is readable while an event waits."""
        return _native.descriptor(self)

    def create_queue_pair(
        self,
        domain: ProtectionDomain | None = None,
        sends: CompletionQueue | None = None,
        receives: CompletionQueue | None = None,
        *,
        send_depth: int = DEFAULTS.send_depth,
        receive_depth: int = DEFAULTS.receive_depth,
        send_pieces: int = DEFAULTS.send_pieces,
        receive_pieces: int = DEFAULTS.receive_pieces,
        inline_size: int = DEFAULTS.inline_size,
        shared_receives: SharedReceiveQueue | None = None,
    ) -> QueuePair:
        """Makes its own queue pair, which connecting moves through its states. What is not given is made too."""
        if self._queues is not None and self._queues[0].closed:
            self._close_parts()  # To drop them later would close the queues that take their places.
        pair, own_sends, own_receives = _native.create_own_queue_pair(self, locals())
        pair = remember(adopt(QueuePair, pair))
        if shared_receives is not None:
            _native.use(pair, shared_receives)
        queues = (
            sends or remember(adopt(CompletionQueue, own_sends)),
            receives or remember(adopt(CompletionQueue, own_receives)),
        )
        self._queues, self._shared_receives = (pair, *queues), shared_receives
        self._parts = (pair, *(queue for queue in queues if queue not in (sends, receives)))
        return self.queue_pair

    @property
    def queue_pair(self) -> QueuePair:
        """Its own queue pair."""
        return self._own_queues()[0]

    @property
    def send_completions(self) -> CompletionQueue:
        """Where the sends, reads and writes of its own queue pair end."""
        return self._own_queues()[1]

    @property
    def receive_completions(self) -> CompletionQueue:
        """Where its receives end."""
        return self._own_queues()[2]

    def post(self, request: Work | Receive) -> None:
        """Posts to its own queue pair. A receive goes to the shared receive queue, if that has one."""
        shared = self._shared_receives if isinstance(request, Receive) else None
        (shared or self.queue_pair).post(request)

    def move_to(self, external: QueuePair, state: State | str) -> None:
        """Takes an external queue pair to `state`, by way of those between, with the attributes of this connection.

        The passive side does so before accept(); the active side after CONNECT_RESPONSE, and then calls establish().
        """
        _native.move_external(self, external, State.of(state))

    def attributes_for(self, state: State | str) -> dict[str, Any]:
        """The keywords of QueuePair.modify() for one such step."""
        found, mask = _native.attributes_for(self, State.of(state))
        return {name: value for name, value in name_attributes(found).items() if mask >> MASK_BITS[name] & 1}

    def establish(self) -> None:
        """Completes the connection of an external queue pair, on the active side."""
        _native.establish(self)

    @property
    def device(self) -> Device:
        """Another owner of its device, which it gets from resolving, from a request, or from binding to one address."""
        return adopt(Device, _native.device_of(self))

    @property
    def domain(self) -> ProtectionDomain:
        """Another owner of its queue pair's domain; or, before there is one, of the one that the device's ids share."""
        return adopt(ProtectionDomain, _native.domain_of(self))

    def register_for_messages(self, buffer: Buffer) -> MemoryRegion:
        """Registers memory that the peer may not touch."""
        return MemoryRegion(self.domain, buffer)

    def register_for_read(self, buffer: Buffer) -> MemoryRegion:
        """Registers memory that the peer may read. It can be written locally too, unless the buffer is read-only."""
        local = Access.LOCAL_WRITE if _native.is_writable(buffer) else Access.NONE
        return MemoryRegion(self.domain, buffer, Access.REMOTE_READ | local)

    def register_for_write(self, buffer: Buffer) -> MemoryRegion:
        """Registers memory that the peer may write."""
        return MemoryRegion(self.domain, buffer, Access.REMOTE_WRITE)

    @property
    def local_address(self) -> SocketAddress:
        """Its own host and port."""
        return SocketAddress(*_native.local_address(self))

    @property
    def peer_address(self) -> SocketAddress:
        """The peer's host and port."""
        return SocketAddress(*_native.peer_address(self))

    @property
    def port_space(self) -> PortSpace:
        """What it was made with."""
        return PortSpace(_native.port_space(self))

    def _close_parts(self) -> None:
        for part in self._parts:
            part.close()

    def _step(self, timeout: float | None, start: Any, *arguments: object) -> None:
        if self._start(timeout, start, arguments):
            self.finish(timeout)

    async def _step_async(self, timeout: float | None, start: Any, *arguments: object) -> None:
        if self._start(timeout, start, arguments):
            await self.finish_async(timeout)

    def _start(self, timeout: float | None, start: Any, arguments: tuple[object, ...]) -> bool:
        deadline_after(timeout)  # A bad one must start nothing.
        start(self, *arguments)
        wake(self)
        return self._synchronous

    def _try_next_request(self) -> "Id | None":
        if (found := _native.next_request(self)) is None:
            return None
        request = remember(adopt(Id, found))
        request._synchronous = True
        return request

    def _own_queues(self) -> tuple[QueuePair, CompletionQueue, CompletionQueue]:
        _native.port_space(self)  # Raises if it is closed.
        if self._queues is None:
            raise InvalidArgumentError(errno.EINVAL, "Id", "it has no queue pair yet. Call create_queue_pair()")
        return self._queues

    def _details(self) -> str:
        local, peer = self.local_address, self.peer_address
        return self.port_space.name + (f" {local}" if local.host else "") + (f" to {peer}" if peer.host else "")
