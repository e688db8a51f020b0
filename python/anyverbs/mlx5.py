"""What only mlx5 (ConnectX) devices have. On any other device these raise UnsupportedError.

DC is in QueuePair: see Transport.DC_INITIATOR and Transport.DC_TARGET.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from anyverbs import _native
from anyverbs._attributes import convert
from anyverbs._devices import Device, ProtectionDomain
from anyverbs._enums import Access, Flags
from anyverbs._memory import MemoryRegion
from anyverbs._native import Owner, RemoteBuffer, Slice, Work

__all__ = ["Capabilities", "ContextFlags", "CreateFlags", "IndirectKey", "SendOps", "capabilities", "is_supported"]


class CreateFlags(Flags):
    """Options for QueuePair(mlx5_flags=), as in mlx5dv_qp_create_flags. The first three are only for raw packets."""

    NONE = 0
    TUNNEL_OFFLOADS = 1
    """Checksums, segmentation and RSS also work on the headers inside a tunnel."""
    ALLOW_SELF_LOOPBACK_UNICAST = 2
    """It may receive unicast frames that the same open device has sent."""
    ALLOW_SELF_LOOPBACK_MULTICAST = 4
    """It may receive multicast frames that the same open device has sent."""
    DISABLE_SCATTER_TO_CQE = 8
    """Small messages never travel inside their completion."""
    ALLOW_SCATTER_TO_CQE = 16
    """Small messages may travel inside their completion. This is safe only for host memory."""
    PACKET_BASED_CREDITS = 32
    """RC's flow control counts packets instead of messages."""
    SIGNATURE_PIPELINING = 64
    """The send queue stops after a signature error. The software NIC refuses this."""
    OUT_OF_ORDER_PLACEMENT = 128
    """The device may place received data out of order. The software NIC refuses this."""


class SendOps(Flags):
    """Further requests that QueuePair(mlx5_send_ops=) allows, as in mlx5dv_qp_create_send_ops_flags."""

    NONE = 0
    INTERLEAVED_LAYOUT = 1
    """Giving an IndirectKey a repeating layout."""
    LIST_LAYOUT = 2
    """Giving an IndirectKey a list of pieces."""
    CONFIGURE_KEY = 4
    """mlx5dv_wr_mkey_configure(), through the raw handle only."""
    RAW_WQE = 8
    """mlx5dv_wr_raw_wqe(), through the raw handle only."""
    MEMCPY = 16
    """mlx5dv_wr_memcpy(), through the raw handle only."""


class ContextFlags(Flags):
    """The optional features of an mlx5 device, as in mlx5dv_context_flags."""

    CQE_V1 = 1
    """Completion entries have the format of version 1."""
    MPW_ALLOWED = 4
    """One send entry may hold several packets."""
    ENHANCED_MPW = 8
    """It has the enhanced form of such entries."""
    CQE_128B_COMP = 16
    """Completion entries of 128 bytes can be compressed."""
    CQE_128B_PAD = 32
    """Completion entries can be padded to 128 bytes."""
    PACKET_BASED_CREDIT_MODE = 64
    """It has CreateFlags.PACKET_BASED_CREDITS."""
    REAL_TIME_TS = 128
    """Timestamps can be in real time."""
    BLUEFLAME = 256
    """A request can be written straight to the device, together with its doorbell."""


@dataclass(frozen=True)
class Capabilities:
    """The limits and features of an mlx5 device, from mlx5dv_query_device(3)."""

    flags: ContextFlags
    tunnel_offloads: int
    max_dynamic_doorbells: int
    lag_ports: int
    log_max_dc_streams: int
    max_memcpy_length: int


def is_supported(device: Device) -> bool:
    """Whether it is an mlx5 device."""
    return _native.is_mlx5(device)


def capabilities(device: Device) -> Capabilities:
    """What this mlx5 device can do."""
    return Capabilities(**convert(_native.mlx5_capabilities(device), flags=ContextFlags))


class IndirectKey(Owner):
    """A key that presents scattered memory as one buffer, whose addresses start at 0.

    It gets a layout through an RC queue pair with the matching SendOps, and keeps the regions of that layout alive.
    Work.invalidate(key.remote().key) must come between two layouts. An interleaved layout takes one entry more than it
    has strides.
    """

    def __init__(self, domain: ProtectionDomain, max_entries: int) -> None:
        super().__init__(_native.create_indirect_key(domain, max_entries))

    def list(
        self, pieces: Iterable[MemoryRegion | Slice], access: Access, *, id: object = None, signaled: bool = True
    ) -> Work:
        """The work that lays the pieces end to end."""
        return _native.set_layout(self, [*pieces], [], 1, access, id, signaled)

    def interleave(
        self,
        strides: Iterable[tuple[MemoryRegion | Slice, int]],
        rounds: int,
        access: Access,
        *,
        id: object = None,
        signaled: bool = True,
    ) -> Work:
        """The work that sets a repeating layout. Each round takes, of each (first, skip), as many bytes as `first` has.

        The next round starts `skip` bytes after the end of those.
        """
        pairs = [*strides]
        firsts, skips = [first for first, _ in pairs], [skip for _, skip in pairs]
        return _native.set_layout(self, firsts, skips, rounds, access, id, signaled)

    @property
    def size(self) -> int:
        """The size of the latest layout, in bytes."""
        return self.remote().length

    def slice(self, offset: int = 0, length: int | None = None) -> Slice:
        """A part of it, as the local side of work."""
        return _native.key_slice(self, offset, length)

    def remote(self, offset: int = 0, length: int | None = None) -> RemoteBuffer:
        """What a peer needs to reach it, or a part of it."""
        return _native.granted(self).slice(offset, length)

    def _details(self) -> str:
        return f"size={self.size}"
