"""Raw Ethernet frames: the rules that steer them, and the queues that share them out.

A QueuePair with Transport.RAW_PACKET sends and receives them. On a card all of this needs CAP_NET_RAW.
"""

import errno
import re
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Any, NamedTuple, TypeAlias

from anyverbs import _native
from anyverbs._attributes import convert
from anyverbs._completions import CompletionQueue
from anyverbs._devices import Device, ProtectionDomain
from anyverbs._enums import Choice, Flags
from anyverbs._errors import InvalidArgumentError
from anyverbs._native import Owner
from anyverbs._owners import remember
from anyverbs._queue_pairs import QueuePair
from anyverbs.mlx5 import CreateFlags

__all__ = [
    "Counts",
    "Flow",
    "FlowCounter",
    "FlowKind",
    "HashFields",
    "Match",
    "Protocol",
    "RssQueuePair",
    "WorkQueue",
    "WorkQueueOptions",
    "mac",
]

_Masked: TypeAlias = int | tuple[int, int] | None
_MaskedMac: TypeAlias = bytes | str | tuple[bytes | str, bytes | str] | None
_Network: TypeAlias = str | IPv4Address | IPv6Address | IPv4Network | IPv6Network | None
_KEY_BYTES = 40


def mac(device: Device, port: int = 1) -> bytes:
    """The six bytes of the port's own address."""
    return _native.mac(device, port)


class Protocol(Choice):
    """What an IP packet carries. A Match also takes any other protocol's number."""

    TCP = 6
    UDP = 17
    GRE = 47


class FlowKind(Choice):
    """Which frames a Flow gets. Only NORMAL has a match or an action."""

    NORMAL = 0
    """The frames that fit its match."""
    ALL_DEFAULT = 1
    """All frames that no other rule traps."""
    MULTICAST_DEFAULT = 2
    """The multicast frames that no other rule traps."""
    SNIFFER = 3
    """A copy of all that the port sends and receives."""


class HashFields(Flags):
    """What RSS hashes. One queue pair has one IP version, and either TCP or UDP.

    INNER takes the fields from inside a tunnel, and needs mlx5.CreateFlags.TUNNEL_OFFLOADS.
    """

    NONE = 0
    SOURCE_IPV4 = 1
    DESTINATION_IPV4 = 2
    SOURCE_IPV6 = 4
    DESTINATION_IPV6 = 8
    SOURCE_TCP_PORT = 16
    DESTINATION_TCP_PORT = 32
    SOURCE_UDP_PORT = 64
    DESTINATION_UDP_PORT = 128
    INNER = 1 << 31


_UDP_OVER_IPV4 = (
    HashFields.SOURCE_IPV4 | HashFields.DESTINATION_IPV4 | HashFields.SOURCE_UDP_PORT | HashFields.DESTINATION_UDP_PORT
)


@dataclass(frozen=True, kw_only=True)
class Match:
    """What one stack of headers must have. A field that is left out matches anything.

    A number or a MAC may be a pair of a value and a mask. A MAC is six bytes, or text such as "02:00:00:00:00:01".

    vlan: the whole tag. Its low 12 bits are the VLAN's number.
    source_ip, destination_ip: an address or a network, such as "10.1.2.3", "10.0.0.0/8" or "::/0".
    traffic_class, protocol: for IPv4, unless another field is of IPv6. TCP, UDP and GRE match in both versions.
    source_port, destination_port: these need the protocol TCP or UDP.
    """

    destination_mac: _MaskedMac = None
    source_mac: _MaskedMac = None
    ether_type: _Masked = None
    vlan: _Masked = None
    source_ip: _Network = None
    destination_ip: _Network = None
    traffic_class: _Masked = None
    flow_label: _Masked = None
    protocol: Protocol | str | int | None = None
    source_port: _Masked = None
    destination_port: _Masked = None


def _parse_mac(given: _MaskedMac) -> Any:
    if isinstance(given, tuple):
        return tuple(map(_parse_mac, given))
    if isinstance(given, str) and re.fullmatch(r"\s*[0-9a-fA-F]{2}([:-]?[0-9a-fA-F]{2}){5}\s*", given):
        return bytes.fromhex(re.sub("[:-]", "", given))
    if given is None or (isinstance(given, bytes | bytearray | memoryview) and len(bytes(given)) == 6):
        return given and bytes(given)
    cause = f"{given!r} is not a MAC. Give six bytes, or text such as '02:00:00:00:00:01'"
    raise InvalidArgumentError(errno.EINVAL, "Flow", cause)


def _network_text(given: _Network) -> str:
    if given is not None and not str(given).strip():
        raise InvalidArgumentError(errno.EINVAL, "Flow", "an IP address is empty. To match any, leave it out")
    return "" if given is None else str(given).strip()


def _fields_of(match: Match | None, name: str) -> dict[str, Any]:
    if not isinstance(match, Match | None):
        raise TypeError(f"{name} must be a Match, not {type(match).__name__}")
    return convert(
        vars(match or Match()),
        destination_mac=_parse_mac,
        source_mac=_parse_mac,
        source_ip=_network_text,
        destination_ip=_network_text,
        protocol=lambda given: Protocol.of(given) if isinstance(given, str) else given,
    )


class Counts(NamedTuple):
    """What a FlowCounter has counted. The bytes include the four of each frame's check sequence."""

    frames: int
    bytes: int


class FlowCounter(Owner):
    """Counts the frames that match any Flow which names it."""

    def __init__(self, device: Device) -> None:
        super().__init__(_native.create_flow_counter(device))

    def read(self) -> Counts:
        """What it has counted. A card can be asked only while such a Flow is open."""
        return Counts(*_native.read_flow_counter(self))


@dataclass(frozen=True)
class WorkQueueOptions:
    """What a work queue was made with, with the depth and pieces that the device granted."""

    depth: int
    pieces: int
    strips_vlan: bool
    scatters_fcs: bool
    stride_size: int
    strides: int


class WorkQueue(_native.WorkQueueBase):
    """A receive queue for an RssQueuePair. It starts ready.

    strips_vlan: takes the VLAN tag out of each frame, and gives it as Completion.vlan.
    scatters_fcs: leaves the four bytes of the frame check sequence at the end of each frame.
    stride_size, strides: both make an mlx5 multi-packet queue, where each Receive is one piece of their product, and
        takes many frames. Its completion queue must have `frames` and serve nothing else, and grows to fit.
    """

    def __init__(
        self,
        domain: ProtectionDomain,
        completions: CompletionQueue,
        depth: int = 256,
        *,
        pieces: int = 1,
        strips_vlan: bool = False,
        scatters_fcs: bool = False,
        stride_size: int = 0,
        strides: int = 0,
    ) -> None:
        super().__init__(_native.create_work_queue(domain, completions, locals()))
        remember(self)

    @property
    def options(self) -> WorkQueueOptions:
        """What it was made with, and what the device granted."""
        return WorkQueueOptions(**convert(_native.work_queue_options(self), strips_vlan=bool, scatters_fcs=bool))

    def reset(self) -> None:
        """Forgets its receives and its completions, and makes it ready again after an error."""
        discarded = _native.posted_work(self)
        _native.reset_work_queue(self)
        _native.forget_work(discarded)


class RssQueuePair(Owner):
    """Spreads the frames of its flows over work queues, by a hash of their headers. It does not send.

    queues: the low bits of the hash choose among them. They are repeated unless their number is a power of two.
    key: the 40 bytes of the Toeplitz hash. By default that of Microsoft's specification of RSS.
    """

    def __init__(
        self,
        domain: ProtectionDomain,
        queues: Iterable[WorkQueue],
        *,
        fields: HashFields = _UDP_OVER_IPV4,
        key: bytes | None = None,
        mlx5_flags: CreateFlags = CreateFlags.NONE,
        port: int = 1,
    ) -> None:
        if key is not None and len(key := bytes(memoryview(key))) != _KEY_BYTES:
            raise InvalidArgumentError(errno.EINVAL, "RssQueuePair", f"the key has {len(key)} bytes, but must have 40")
        self._queues = tuple(queues)
        options = {"fields": fields, "key": key, "mlx5_flags": mlx5_flags, "port": port}
        super().__init__(_native.create_rss(domain, self._queues, options))


class Flow(Owner):
    """A rule of the port that gives frames to a queue pair. It holds until it, or that queue pair, is closed.

    match, inner: the outer headers, and those inside a VXLAN or GRE tunnel.
    priority: from 0, which is tried first, to 15.
    traps: if false, a frame that matches goes on to later rules too.
    egress: it is for frames that the port sends, and can only drop and count them.
    tag: 24 bits, for Completion.tag.
    """

    def __init__(
        self,
        queue_pair: QueuePair | RssQueuePair,
        match: Match | None = None,
        *,
        kind: FlowKind | str = FlowKind.NORMAL,
        vxlan_id: _Masked = None,
        gre_key: _Masked = None,
        gre_protocol: _Masked = None,
        inner: Match | None = None,
        priority: int = 0,
        traps: bool = True,
        egress: bool = False,
        tag: int | None = None,
        drops: bool = False,
        counter: FlowCounter | None = None,
    ) -> None:
        parsed = {"kind": FlowKind.of(kind), "match": _fields_of(match, "match"), "inner": _fields_of(inner, "inner")}
        super().__init__(_native.create_flow(queue_pair, locals() | parsed))
        # A rule that nobody names would otherwise end at once, and its frames would be lost in silence.
        self._siblings: set[Flow] = vars(queue_pair).setdefault("_flows", set())
        self._siblings.add(self)

    def close(self) -> None:
        """Ends the rule. Frames that have matched it are still delivered."""
        super().close()
        self._siblings.discard(self)
