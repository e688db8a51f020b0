"""What devices say about themselves. Fields that come from a verbs struct have its names."""

from dataclasses import dataclass
from ipaddress import IPv6Address
from typing import Any

from anyverbs._enums import Flags, Report


class NodeType(Report):
    """What kind of node a device is, as in ibv_node_type."""

    UNKNOWN = -1
    CA = 1
    """A channel adapter, which is an InfiniBand or RoCE card."""
    SWITCH = 2
    ROUTER = 3
    RNIC = 4
    """An iWARP card."""
    USNIC = 5
    """A Cisco usNIC."""
    USNIC_UDP = 6
    """A Cisco usNIC that uses UDP."""
    UNSPECIFIED = 7
    """None of the others, as with EFA."""


class TransportType(Report):
    """The protocol family of a device, as in ibv_transport_type."""

    UNKNOWN = -1
    IB = 0
    """InfiniBand's transport, which RoCE uses too."""
    IWARP = 1
    """RDMA over TCP."""
    USNIC = 2
    USNIC_UDP = 3
    UNSPECIFIED = 4
    """None of the others, as with EFA."""


class PortState(Report):
    """The logical state of a port, as in ibv_port_state."""

    NOP = 0
    """A reserved value, which means no change of state."""
    DOWN = 1
    """There is no link."""
    INIT = 2
    """The link is up, but the subnet manager has not configured the port."""
    ARMED = 3
    """The port is configured, but does not send data yet."""
    ACTIVE = 4
    """The port carries data."""
    ACTIVE_DEFER = 5
    """The port was active, and waits briefly for its link to recover."""


class LinkLayer(Report):
    """The kind of link that a port is on. An EFA's is UNSPECIFIED."""

    UNSPECIFIED = 0
    INFINIBAND = 1
    ETHERNET = 2


class GidType(Report):
    """The protocol that an address of a port is for, as in ibv_gid_type."""

    IB = 0
    """InfiniBand."""
    ROCE_V1 = 1
    """RDMA directly in Ethernet frames."""
    ROCE_V2 = 2
    """RDMA in UDP packets, which can be routed."""


class Atomics(Report):
    """How far the atomic operations of a device are atomic."""

    NONE = 0
    """The device has no atomic operations."""
    DEVICE = 1
    """They are atomic among the queue pairs of this device."""
    GLOBAL = 2
    """They are also atomic with those of the CPU and of other devices."""


class DeviceFlags(Flags):
    """The optional features of a device, as in ibv_device_cap_flags."""

    RESIZE_MAX_WR = 1 << 0
    """A queue pair's depth can be changed."""
    BAD_PKEY_CNTR = 1 << 1
    """It counts packets with a wrong partition key."""
    BAD_QKEY_CNTR = 1 << 2
    """It counts packets with a wrong Q_Key."""
    RAW_MULTI = 1 << 3
    """Raw packets can be multicast."""
    AUTO_PATH_MIG = 1 << 4
    """A connection can move to an alternate path by itself."""
    CHANGE_PHY_PORT = 1 << 5
    """A drained queue pair can move to another port."""
    UD_AV_PORT_ENFORCE = 1 << 6
    """It checks that an address handle is for the port of the UD queue pair."""
    CURR_QP_STATE_MOD = 1 << 7
    """A change of a queue pair may say which state it starts from."""
    SHUTDOWN_PORT = 1 << 8
    """A port can be shut down."""
    INIT_TYPE = 1 << 9
    """A port's InitType can be set."""
    PORT_ACTIVE_EVENT = 1 << 10
    """It reports when a port becomes active."""
    SYS_IMAGE_GUID = 1 << 11
    """It has a system image GUID."""
    RC_RNR_NAK_GEN = 1 << 12
    """An RC queue pair with no receive posted tells the sender to try again."""
    SRQ_RESIZE = 1 << 13
    """A shared receive queue's depth can be changed."""
    N_NOTIFY_CQ = 1 << 14
    """A completion queue can give its event after a number of completions."""
    MEM_WINDOW = 1 << 17
    """It has memory windows."""
    UD_IP_CSUM = 1 << 18
    """It computes IP checksums on UD."""
    XRC = 1 << 20
    """It has the XRC transport."""
    MEM_MGT_EXTENSIONS = 1 << 21
    """Work requests can invalidate keys."""
    MEM_WINDOW_TYPE_2A = 1 << 23
    """It has type 2 windows that are tied to a queue pair's number."""
    MEM_WINDOW_TYPE_2B = 1 << 24
    """It has type 2 windows that are tied to a queue pair's number and its domain."""
    RC_IP_CSUM = 1 << 25
    """It computes IP checksums on RC."""
    RAW_IP_CSUM = 1 << 26
    """It computes IP checksums of raw packets."""
    MANAGED_FLOW_STEERING = 1 << 29
    """It steers frames by flow rules."""


class PortFlags(Flags):
    """The optional features of a port, as in ibv_port_cap_flags. Most concern InfiniBand's subnet management."""

    SM = 1 << 1
    """A subnet manager runs on this port."""
    NOTICE_SUP = 1 << 2
    """It keeps notices for a manager to read."""
    TRAP_SUP = 1 << 3
    """It sends traps to a manager."""
    OPT_IPD_SUP = 1 << 4
    """It has the optional inter-packet delays."""
    AUTO_MIGR_SUP = 1 << 5
    """It has automatic path migration."""
    SL_MAP_SUP = 1 << 6
    """It maps service levels to virtual lanes."""
    MKEY_NVRAM = 1 << 7
    """It keeps its management key without power."""
    PKEY_NVRAM = 1 << 8
    """It keeps its partition keys without power."""
    LED_INFO_SUP = 1 << 9
    """A manager can control its LED."""
    SYS_IMAGE_GUID_SUP = 1 << 11
    """It has a system image GUID."""
    PKEY_SW_EXT_PORT_TRAP_SUP = 1 << 12
    """A switch sends traps for wrong partition keys at its external ports."""
    EXTENDED_SPEEDS_SUP = 1 << 14
    """It has the link speeds from FDR upwards."""
    CAP_MASK2_SUP = 1 << 15
    """It has a second mask of capabilities."""
    CM_SUP = 1 << 16
    """It has a connection manager."""
    SNMP_TUNNEL_SUP = 1 << 17
    """It has an agent that tunnels SNMP."""
    REINIT_SUP = 1 << 18
    """Its node can be reinitialized."""
    DEVICE_MGMT_SUP = 1 << 19
    """It has an agent for device management."""
    VENDOR_CLASS_SUP = 1 << 20
    """It has an agent for a vendor's own management class."""
    DR_NOTICE_SUP = 1 << 21
    """It has notices for directed routes."""
    CAP_MASK_NOTICE_SUP = 1 << 22
    """It reports changes of these flags."""
    BOOT_MGMT_SUP = 1 << 23
    """It has an agent for boot management."""
    LINK_LATENCY_SUP = 1 << 24
    """It reports its link's round-trip time."""
    CLIENT_REG_SUP = 1 << 25
    """The subnet manager can ask its clients to register again."""
    IP_BASED_GIDS = 1 << 26
    """Its GIDs are made from IP addresses, as on RoCE."""


class Hex(int):
    """A number that reads better in hexadecimal."""

    def __repr__(self) -> str:
        return hex(self)

    __str__ = int.__repr__


def convert(found: dict[str, Any], **kinds: Any) -> dict[str, Any]:
    return found | {name: kind(found[name]) for name, kind in kinds.items()}


def mtu_bytes(code: int) -> int:
    return 128 << code if code else 0


@dataclass(frozen=True)
class DeviceInfo:
    """An entry of the device list. `index` is the kernel's stable number for it, or -1."""

    name: str
    guid: int
    index: int
    node_type: NodeType
    transport_type: TransportType
    software: bool


def make_info(name: str, guid: int, index: int, node: int, transport: int, software: bool) -> DeviceInfo:
    return DeviceInfo(name, Hex(guid), index, NodeType(node), TransportType(transport), software)


@dataclass(frozen=True)
class DeviceAttributes:
    """Identity, limits and capabilities, as ibv_query_device(3) describes them."""

    fw_ver: str
    sys_image_guid: int
    vendor_id: int
    vendor_part_id: int
    hw_ver: int
    phys_port_cnt: int
    device_cap_flags: DeviceFlags
    atomic_cap: Atomics
    on_demand_paging: bool
    page_size_cap: int
    max_mr_size: int
    max_qp: int
    max_qp_wr: int
    max_sge: int
    max_sge_rd: int
    max_cq: int
    max_cqe: int
    max_mr: int
    max_pd: int
    max_qp_rd_atom: int
    max_qp_init_rd_atom: int
    max_mw: int
    max_mcast_grp: int
    max_mcast_qp_attach: int
    max_ah: int
    max_srq: int
    max_srq_wr: int
    max_srq_sge: int
    max_pkeys: int
    max_dm_size: int
    hca_core_clock: int


def make_device_attributes(found: dict[str, Any]) -> DeviceAttributes:
    found["fw_ver"] = found["fw_ver"].partition(b"\0")[0].decode(errors="replace")
    found = convert(found, sys_image_guid=Hex, vendor_id=Hex, vendor_part_id=Hex, page_size_cap=Hex)
    return DeviceAttributes(**convert(found, device_cap_flags=DeviceFlags, atomic_cap=Atomics))


@dataclass(frozen=True)
class PortAttributes:
    """The state and limits of a port, as ibv_query_port(3) describes them, but with the MTUs in bytes."""

    state: PortState
    link_layer: LinkLayer
    active_mtu: int
    max_mtu: int
    max_msg_sz: int
    lid: int
    sm_lid: int
    lmc: int
    gid_tbl_len: int
    pkey_tbl_len: int
    port_cap_flags: PortFlags
    active_width: int
    active_speed: int
    phys_state: int


def make_port_attributes(found: dict[str, Any]) -> PortAttributes:
    found = convert(found, state=PortState, link_layer=LinkLayer, port_cap_flags=PortFlags)
    return PortAttributes(**convert(found, active_mtu=mtu_bytes, max_mtu=mtu_bytes))


@dataclass(frozen=True)
class GidEntry:
    """An address of a port. Path.gid_index chooses one."""

    gid: IPv6Address
    index: int
    type: GidType
