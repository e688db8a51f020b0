"""How queue pairs find each other."""

from dataclasses import dataclass
from ipaddress import IPv6Address
from typing import Any

from anyverbs import _native
from anyverbs._attributes import Hex, convert
from anyverbs._devices import ProtectionDomain
from anyverbs._enums import Transport
from anyverbs._native import Completion, Owner
from anyverbs._owners import adopt, fields_of

DEFAULT_KEY: int = _native.queue_pair_defaults()["key"]
_NO_GID = IPv6Address(0)
_HEADER_BYTES = 40


@dataclass(frozen=True)
class Address:
    """All that a peer needs to connect or send to a queue pair. Pickle it, or take bytes() of it.

    `key` is the Q_Key or a DC target's access key, `mtu` is in bytes, and `reads` is how many reads and atomics it
    serves at once.
    """

    transport: Transport = Transport.RC
    gid: IPv6Address = _NO_GID
    lid: int = 0
    number: int = 0
    key: int = 0
    psn: int = 0
    mtu: int = 0
    reads: int = 0

    def __bytes__(self) -> bytes:
        return _native.serialize_address(fields_of(self, Address, "address"))

    @staticmethod
    def from_bytes(data: bytes | bytearray | memoryview) -> "Address":
        """The inverse of bytes(), which gives the same 40 bytes on every machine."""
        return make_address(_native.parse_address(memoryview(data).tobytes()))


def make_address(found: dict[str, Any]) -> Address:
    return Address(**convert(found, transport=Transport, gid=IPv6Address, number=Hex, key=Hex))


@dataclass(frozen=True, kw_only=True)
class Path:
    """The local end of a route. The default GID is the first, but on Ethernet the best RoCE v2 entry."""

    port: int = 1
    gid_index: int | None = None
    service_level: int = 0
    traffic_class: int = 0
    hop_limit: int = 64


@dataclass(frozen=True, kw_only=True)
class Route:
    """A whole ibv_ah_attr, with the fields of its GRH beside the others."""

    dlid: int = 0
    sl: int = 0
    src_path_bits: int = 0
    static_rate: int = 0
    port_num: int = 1
    is_global: bool = False
    dgid: IPv6Address = _NO_GID
    flow_label: int = 0
    sgid_index: int = 0
    hop_limit: int = 64
    traffic_class: int = 0


def make_route(found: dict[str, Any]) -> Route:
    return Route(**convert(found, is_global=bool, dgid=IPv6Address))


class AddressHandle(Owner):
    """A destination for UD, SRD and DC work: pass it as `to`."""

    def __init__(self, domain: ProtectionDomain, peer: Address, path: Path | None = None) -> None:
        local = fields_of(path or Path(), Path, "path")
        super().__init__(_native.create_address_handle(domain, fields_of(peer, Address, "peer"), local))

    @staticmethod
    def from_route(domain: ProtectionDomain, route: Route, number: int, key: int) -> "AddressHandle":
        """The queue pair `number`, with that Q_Key or DC key, at the end of a route."""
        return adopt(AddressHandle, _native.create_routed_handle(domain, fields_of(route, Route, "route"), number, key))

    @staticmethod
    def reply_to(
        domain: ProtectionDomain,
        completion: Completion,
        received: bytes | bytearray | memoryview,
        key: int = DEFAULT_KEY,
        port: int = 1,
    ) -> "AddressHandle":
        """The sender of a UD message. `received` is the receive buffer, which starts with 40 bytes of header."""
        header = memoryview(received).cast("B")[:_HEADER_BYTES].tobytes()
        return adopt(AddressHandle, _native.reply_to(domain, completion, header, key, port))

    @property
    def number(self) -> int:
        """The number of the peer's queue pair."""
        return _native.number(self)

    @property
    def key(self) -> int:
        """The peer's Q_Key or DC key."""
        return _native.handle_key(self)

    def _details(self) -> str:
        return f"number={self.number:#x} key={self.key:#x}"
