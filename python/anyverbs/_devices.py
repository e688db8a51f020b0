"""Devices, and the domains that group their objects."""

from dataclasses import dataclass
from ipaddress import IPv6Address

from anyverbs import _native
from anyverbs._attributes import (
    DeviceAttributes,
    DeviceInfo,
    GidEntry,
    GidType,
    PortAttributes,
    make_device_attributes,
    make_info,
    make_port_attributes,
)
from anyverbs._enums import Report
from anyverbs._native import Owner
from anyverbs._owners import adopt, find
from anyverbs._waiting import wait, wait_async


class DeviceEventType(Report):
    """What a DeviceEvent reports, as in ibv_event_type."""

    CQ_ERR = 0
    """A completion queue has failed, usually by overflowing."""
    QP_FATAL = 1
    """A queue pair went to ERROR for a reason that no completion could report."""
    QP_REQ_ERR = 2
    """A queue pair went to ERROR because a peer's request was invalid."""
    QP_ACCESS_ERR = 3
    """A queue pair went to ERROR because a peer's request lacked a right."""
    COMM_EST = 4
    """A first message reached a queue pair in READY_TO_RECEIVE."""
    SQ_DRAINED = 5
    """A queue pair in SEND_DRAINED has finished the sends that had begun."""
    PATH_MIG = 6
    """A connection has moved to its alternate path."""
    PATH_MIG_ERR = 7
    """A connection could not move to its alternate path."""
    DEVICE_FATAL = 8
    """The device has failed."""
    PORT_ACTIVE = 9
    """A port has come up."""
    PORT_ERR = 10
    """A port has gone down."""
    LID_CHANGE = 11
    """A port has a new LID."""
    PKEY_CHANGE = 12
    """A port's table of partition keys has changed."""
    SM_CHANGE = 13
    """A port has a new subnet manager."""
    SRQ_ERR = 14
    """A shared receive queue has failed."""
    SRQ_LIMIT_REACHED = 15
    """A shared receive queue has fewer receives left than the limit that it was armed with."""
    QP_LAST_WQE_REACHED = 16
    """A queue pair in ERROR will take no more receives from its shared receive queue."""
    CLIENT_REREGISTER = 17
    """The subnet manager asks programs to renew their subscriptions, such as multicast groups."""
    GID_CHANGE = 18
    """A port's GID table has changed."""
    WQ_FATAL = 19
    """A work queue has failed."""


@dataclass(frozen=True)
class DeviceEvent:
    """An asynchronous event, already acknowledged. It may name a queue that is still open, or a port."""

    type: DeviceEventType
    queue: Owner | None
    port: int


def devices() -> list[DeviceInfo]:
    """The devices of the backend in use."""
    return [make_info(*found) for found in _native.devices()]


class Device(Owner):
    """An open device. With no name: that of the demanded profile, or the first that is active, or the first."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(_native.open_device(name or ""))

    @property
    def info(self) -> DeviceInfo:
        """Its name and GUID, and whether it is the software NIC."""
        return make_info(*_native.device_info(self))

    @property
    def attributes(self) -> DeviceAttributes:
        """Its limits and capabilities."""
        return make_device_attributes(_native.device_attributes(self))

    def port(self, number: int = 1) -> PortAttributes:
        """The present attributes of a port. They count from 1."""
        return make_port_attributes(_native.port_attributes(self, number))

    def gids(self, port: int = 1) -> list[GidEntry]:
        """The entries of a port's GID table that are in use."""
        return [GidEntry(IPv6Address(gid), index, GidType(kind)) for gid, index, kind in _native.gids(self, port)]

    def next_event(self, timeout: float | None = None) -> DeviceEvent:
        """Waits for an asynchronous event."""
        return wait("Device.next_event", self, self._try_next_event, timeout)

    async def next_event_async(self, timeout: float | None = None) -> DeviceEvent:
        """next_event(), for asyncio."""
        return await wait_async("Device.next_event", self, self._try_next_event, timeout)

    def fileno(self) -> int:
        """A descriptor that is readable while an event waits."""
        return _native.descriptor(self)

    def _try_next_event(self) -> DeviceEvent | None:
        found = _native.next_device_event(self)
        return None if found is None else DeviceEvent(DeviceEventType(found[0]), find(found[1]), found[2])

    def _details(self) -> str:
        return f"{self.info.name} ({'software NIC' if self.info.software else 'hardware'})"


class ThreadDomain(Owner):
    """A promise that the queues made under it are used by one thread at a time, so that they need no locks."""

    def __init__(self, device: Device) -> None:
        super().__init__(_native.create_thread_domain(device))


class ProtectionDomain(Owner):
    """A group of regions and queue pairs. A region can be used only through the queue pairs of its own domain."""

    def __init__(self, device: Device) -> None:
        super().__init__(_native.create_domain(device))

    @staticmethod
    def parent(domain: "ProtectionDomain", thread: ThreadDomain) -> "ProtectionDomain":
        """A parent domain: the same protection as `domain`, with a thread domain."""
        return adopt(ProtectionDomain, _native.create_parent_domain(domain, thread))

    @property
    def device(self) -> Device:
        """Another owner of its device."""
        return adopt(Device, _native.device_of(self))

    def _details(self) -> str:
        return f"on {self.device.info.name}"


class XrcDomain(Owner):
    """Groups XRC targets and shared receive queues. Processes that pass descriptors of one file share it."""

    def __init__(self, device: Device, file: int | None = None) -> None:
        super().__init__(_native.create_xrc_domain(device, -1 if file is None else file))
