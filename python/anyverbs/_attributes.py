"""What devices say about themselves. Fields that come from a verbs struct have its names."""

from dataclasses import dataclass
from ipaddress import IPv6Address
from typing import Any

from anyverbs._enums import Flags, Report


class NodeType(Report):
    """ibv_node_type."""

    UNKNOWN = -1
    CA = 1
    SWITCH = 2
    ROUTER = 3
    RNIC = 4
    USNIC = 5
    USNIC_UDP = 6
    UNSPECIFIED = 7


class TransportType(Report):
    """ibv_transport_type: the protocol family of a device."""

    UNKNOWN = -1
    IB = 0
    IWARP = 1
    USNIC = 2
    USNIC_UDP = 3
    UNSPECIFIED = 4


class PortState(Report):
    """ibv_port_state."""

    NOP = 0
    DOWN = 1
    INIT = 2
    ARMED = 3
    ACTIVE = 4
    ACTIVE_DEFER = 5


class LinkLayer(Report):
    """Of a port. EFA's is UNSPECIFIED."""

    UNSPECIFIED = 0
    INFINIBAND = 1
    ETHERNET = 2


class GidType(Report):
    """ibv_gid_type."""

    IB = 0
    ROCE_V1 = 1
    ROCE_V2 = 2


class Atomics(Report):
    """Among whom a device's atomics are atomic: nobody, its own queue pairs, or the CPU too."""

    NONE = 0
    DEVICE = 1
    GLOBAL = 2


class DeviceFlags(Flags):
    """ibv_device_cap_flags."""

    RESIZE_MAX_WR = 1 << 0
    BAD_PKEY_CNTR = 1 << 1
    BAD_QKEY_CNTR = 1 << 2
    RAW_MULTI = 1 << 3
    AUTO_PATH_MIG = 1 << 4
    CHANGE_PHY_PORT = 1 << 5
    UD_AV_PORT_ENFORCE = 1 << 6
    CURR_QP_STATE_MOD = 1 << 7
    SHUTDOWN_PORT = 1 << 8
    INIT_TYPE = 1 << 9
    PORT_ACTIVE_EVENT = 1 << 10
    SYS_IMAGE_GUID = 1 << 11
    RC_RNR_NAK_GEN = 1 << 12
    SRQ_RESIZE = 1 << 13
    N_NOTIFY_CQ = 1 << 14
    MEM_WINDOW = 1 << 17
    UD_IP_CSUM = 1 << 18
    XRC = 1 << 20
    MEM_MGT_EXTENSIONS = 1 << 21
    MEM_WINDOW_TYPE_2A = 1 << 23
    MEM_WINDOW_TYPE_2B = 1 << 24
    RC_IP_CSUM = 1 << 25
    RAW_IP_CSUM = 1 << 26
    MANAGED_FLOW_STEERING = 1 << 29


class PortFlags(Flags):
    """ibv_port_cap_flags."""

    SM = 1 << 1
    NOTICE_SUP = 1 << 2
    TRAP_SUP = 1 << 3
    OPT_IPD_SUP = 1 << 4
    AUTO_MIGR_SUP = 1 << 5
    SL_MAP_SUP = 1 << 6
    MKEY_NVRAM = 1 << 7
    PKEY_NVRAM = 1 << 8
    LED_INFO_SUP = 1 << 9
    SYS_IMAGE_GUID_SUP = 1 << 11
    PKEY_SW_EXT_PORT_TRAP_SUP = 1 << 12
    EXTENDED_SPEEDS_SUP = 1 << 14
    CAP_MASK2_SUP = 1 << 15
    CM_SUP = 1 << 16
    SNMP_TUNNEL_SUP = 1 << 17
    REINIT_SUP = 1 << 18
    DEVICE_MGMT_SUP = 1 << 19
    VENDOR_CLASS_SUP = 1 << 20
    DR_NOTICE_SUP = 1 << 21
    CAP_MASK_NOTICE_SUP = 1 << 22
    BOOT_MGMT_SUP = 1 << 23
    LINK_LATENCY_SUP = 1 << 24
    CLIENT_REG_SUP = 1 << 25
    IP_BASED_GIDS = 1 << 26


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
    """As ibv_query_port(3) describes them, but with the MTUs in bytes."""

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
