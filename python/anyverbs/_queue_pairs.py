"""Queue pairs of every transport, and shared receive queues."""

import errno
from dataclasses import dataclass
from ipaddress import IPv6Address
from typing import Any, NamedTuple, TypedDict, Unpack

from anyverbs import _native
from anyverbs._addresses import Address, Path, Route, make_address, make_route
from anyverbs._attributes import Hex, convert, mtu_bytes
from anyverbs._completions import CompletionQueue
from anyverbs._devices import ProtectionDomain, XrcDomain
from anyverbs._enums import Access, State, Transport
from anyverbs._errors import InvalidArgumentError
from anyverbs._owners import fields_of, remember
from anyverbs.mlx5 import CreateFlags, SendOps


class SharedReceiveQueueAttributes(NamedTuple):
    """What the device granted, and the limit that is armed."""

    depth: int
    pieces: int
    limit: int


class SharedReceiveQueue(_native.WorkQueueBase):
    """A receive queue that many queue pairs share. An XRC queue needs both `xrc_domain` and `completions`."""

    def __init__(
        self,
        domain: ProtectionDomain,
        depth: int = 256,
        *,
        pieces: int = 1,
        xrc_domain: XrcDomain | None = None,
        completions: CompletionQueue | None = None,
    ) -> None:
        options = {"depth": depth, "pieces": pieces, "xrc_domain": xrc_domain, "completions": completions}
        super().__init__(_native.create_shared_queue(domain, options))
        remember(self)

    def arm(self, limit: int) -> None:
        """Asks for one SRQ_LIMIT_REACHED event of the device when fewer than `limit` receives are left."""
        _native.arm_shared_queue(self, limit)

    @property
    def attributes(self) -> SharedReceiveQueueAttributes:
        """Its depth, pieces and limit."""
        return SharedReceiveQueueAttributes(*_native.shared_queue_attributes(self))

    @property
    def number(self) -> int:
        """The number of an XRC queue, which a peer passes as `to`."""
        return _native.number(self)

    def _details(self) -> str:
        return f"depth={self.attributes.depth}"


@dataclass(frozen=True)
class QueuePairOptions:
    """What a queue pair was made with, with the depths and sizes that the device granted."""

    transport: Transport
    send_depth: int
    receive_depth: int
    send_pieces: int
    receive_pieces: int
    inline_size: int
    key: int
    mtu: int
    ack_timeout: int
    retries: int
    rnr_retries: int
    rnr_timer: int
    mlx5_flags: CreateFlags
    mlx5_send_ops: SendOps
    unsolicited_writes: bool
    strips_vlan: bool
    scatters_fcs: bool
    header_size: int


def _make_options(found: dict[str, Any]) -> QueuePairOptions:
    found = convert(found, transport=Transport, key=Hex, unsolicited_writes=bool, strips_vlan=bool, scatters_fcs=bool)
    return QueuePairOptions(**convert(found, mlx5_flags=CreateFlags, mlx5_send_ops=SendOps))


DEFAULTS = _make_options(_native.queue_pair_defaults())


@dataclass(frozen=True)
class QueuePairAttributes:
    """The fields of ibv_qp_attr, with the MTU in bytes. QueuePair.modify() takes the same names."""

    qp_state: State
    path_mtu: int
    qkey: int
    rq_psn: int
    sq_psn: int
    dest_qp_num: int
    qp_access_flags: Access
    ah_attr: Route
    pkey_index: int
    en_sqd_async_notify: bool
    max_rd_atomic: int
    max_dest_rd_atomic: int
    min_rnr_timer: int
    port_num: int
    timeout: int
    retry_cnt: int
    rnr_retry: int


class Changes(TypedDict, total=False):
    qp_state: State | str
    path_mtu: int
    qkey: int
    rq_psn: int
    sq_psn: int
    dest_qp_num: int
    qp_access_flags: Access
    ah_attr: Route
    pkey_index: int
    en_sqd_async_notify: bool
    max_rd_atomic: int
    max_dest_rd_atomic: int
    min_rnr_timer: int
    port_num: int
    timeout: int
    retry_cnt: int
    rnr_retry: int


# The bit of each field in ibv_qp_attr_mask.
MASK_BITS = {
    "qp_state": 0,
    "en_sqd_async_notify": 2,
    "qp_access_flags": 3,
    "pkey_index": 4,
    "port_num": 5,
    "qkey": 6,
    "ah_attr": 7,
    "path_mtu": 8,
    "timeout": 9,
    "retry_cnt": 10,
    "rnr_retry": 11,
    "rq_psn": 12,
    "max_rd_atomic": 13,
    "min_rnr_timer": 15,
    "sq_psn": 16,
    "max_dest_rd_atomic": 17,
    "dest_qp_num": 20,
}
_MTU_CODES = {mtu_bytes(code): code for code in range(1, 6)}


def name_attributes(found: dict[str, Any]) -> dict[str, Any]:
    found = convert(found, qp_state=State, path_mtu=mtu_bytes, qp_access_flags=Access, ah_attr=make_route)
    return convert(found, qkey=Hex, dest_qp_num=Hex, en_sqd_async_notify=bool)


class QueuePair(_native.WorkQueueBase):
    """A send queue and a receive queue. RC, UC and XRC ones need connect(); all others start ready.

    domain: an XrcDomain makes an XRC target, which takes no completion queues.
    completions, receives: where sends end, and where receives do if that is elsewhere.
    send_pieces, receive_pieces: the most slices in one request.
    shared_receives: takes the place of its own receive queue. A DC target must have one.
    access: what peers may do through it, where a region allows that too. By default all that the device can.
    key: the Q_Key of UD and SRD, which has 31 bits, or the access key of a DC target.
    mtu: in bytes. By default the port's, or the peer's if that is smaller.
    reads: reads and atomics in flight, each way. By default the device's limit.
    ack_timeout: 4.096 microseconds times 2 to this power; 0 is for ever.
    rnr_retries, rnr_timer: for when the peer has no receive posted. 7 is for ever, and the code 12 is 0.64 ms.
    unsolicited_writes: on SRD, a peer's write with an immediate consumes no receive.
    strips_vlan, scatters_fcs: for raw packets, as those of ethernet.WorkQueue.
    header_size: for raw packets, the longest `header` of Work.send().
    """

    def __init__(
        self,
        domain: ProtectionDomain | XrcDomain,
        completions: CompletionQueue | None = None,
        receives: CompletionQueue | None = None,
        *,
        transport: Transport | str = Transport.RC,
        send_depth: int = DEFAULTS.send_depth,
        receive_depth: int = DEFAULTS.receive_depth,
        send_pieces: int = DEFAULTS.send_pieces,
        receive_pieces: int = DEFAULTS.receive_pieces,
        inline_size: int = DEFAULTS.inline_size,
        shared_receives: SharedReceiveQueue | None = None,
        access: Access | None = None,
        key: int = DEFAULTS.key,
        path: Path | None = None,
        mtu: int | None = None,
        reads: int | None = None,
        ack_timeout: int = DEFAULTS.ack_timeout,
        retries: int = DEFAULTS.retries,
        rnr_retries: int = DEFAULTS.rnr_retries,
        rnr_timer: int = DEFAULTS.rnr_timer,
        mlx5_flags: CreateFlags = CreateFlags.NONE,
        mlx5_send_ops: SendOps = SendOps.NONE,
        unsolicited_writes: bool = False,
        strips_vlan: bool = False,
        scatters_fcs: bool = False,
        header_size: int = 0,
    ) -> None:
        options = locals() | {"transport": Transport.of(transport), "path": fields_of(path or Path(), Path, "path")}
        super().__init__(_native.create_queue_pair(domain, options))
        if shared_receives is not None:
            _native.use(self, shared_receives)
        remember(self)

    @property
    def number(self) -> int:
        """Its number on the device."""
        return _native.number(self)

    @property
    def address(self) -> Address:
        """What the peer passes to connect(), or to AddressHandle."""
        return make_address(_native.address(self))

    @property
    def options(self) -> QueuePairOptions:
        """What it was made with, and what the device granted."""
        return _make_options(_native.options(self))

    @property
    def state(self) -> State:
        """Its present state. A failed request moves it to ERROR."""
        return State(_native.state(self))

    @property
    def attributes(self) -> QueuePairAttributes:
        """Its present attributes."""
        return QueuePairAttributes(**name_attributes(_native.attributes(self)))

    def connect(self, peer: Address) -> None:
        """Makes an RC, UC or XRC queue pair ready. The peer must do the same before anything is sent to it."""
        before, posted = self.state, _native.posted_work(self)
        _native.connect(self, fields_of(peer, Address, "peer"))
        self._moved(before, posted)

    def move_to(self, state: State | str) -> None:
        """Goes to a state by way of those between. ERROR flushes all outstanding work, and RESET forgets it."""
        before, posted = self.state, _native.posted_work(self)
        _native.move_to(self, State.of(state))
        self._moved(before, posted)

    def modify(self, **changes: Unpack[Changes]) -> None:
        """ibv_modify_qp, for all else. The keywords are fields of QueuePairAttributes, and the mask follows them."""
        attributes: dict[str, Any] = dict(changes)
        if unknown := attributes.keys() - MASK_BITS.keys():
            raise TypeError(f"modify() has no attribute {', '.join(sorted(unknown))}. It has {', '.join(MASK_BITS)}")
        if "qp_state" in attributes:
            attributes["qp_state"] = State.of(attributes["qp_state"])
        if "ah_attr" in attributes:
            attributes["ah_attr"] = fields_of(attributes["ah_attr"], Route, "ah_attr")
        if "path_mtu" in attributes:
            if attributes["path_mtu"] not in _MTU_CODES:
                cause = f"{attributes['path_mtu']} is not one of {', '.join(map(str, _MTU_CODES))} bytes"
                raise InvalidArgumentError(errno.EINVAL, "path_mtu", cause)
            attributes["path_mtu"] = _MTU_CODES[attributes["path_mtu"]]
        discarded = _native.posted_work(self) if attributes.get("qp_state") is State.RESET else []
        _native.modify(self, attributes, sum(1 << MASK_BITS[name] for name in attributes))
        _native.forget_work(discarded)

    def attach(self, group: IPv6Address | str, lid: int = 0) -> None:
        """Joins a UD multicast group, given its GID. Closing the queue pair detaches it."""
        _native.set_membership(self, {"gid": IPv6Address(group).packed, "lid": lid}, True)

    def detach(self, group: IPv6Address | str, lid: int = 0) -> None:
        """Leaves a UD multicast group."""
        _native.set_membership(self, {"gid": IPv6Address(group).packed, "lid": lid}, False)

    def _moved(self, before: State, posted: list[int]) -> None:
        """Releases the work that a way through RESET has discarded."""
        now = self.state
        is_raw = self.options.transport is Transport.RAW_PACKET
        starts_over = before is State.ERROR or (before is State.SEND_ERROR and is_raw)
        if now < before and (starts_over or now < State.READY_TO_SEND):
            _native.forget_work(posted)

    def _details(self) -> str:
        return f"{self.options.transport.name} number={self.number:#x} {self.state.name}"
