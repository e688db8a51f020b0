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
    """mlx5dv_qp_create_flags, for QueuePair(mlx5_flags=). The first three are only for raw packets."""

    NONE = 0
    TUNNEL_OFFLOADS = 1
    ALLOW_SELF_LOOPBACK_UNICAST = 2
    ALLOW_SELF_LOOPBACK_MULTICAST = 4
    DISABLE_SCATTER_TO_CQE = 8
    ALLOW_SCATTER_TO_CQE = 16
    PACKET_BASED_CREDITS = 32
    SIGNATURE_PIPELINING = 64
    OUT_OF_ORDER_PLACEMENT = 128


class SendOps(Flags):
    """mlx5dv_qp_create_send_ops_flags, for QueuePair(mlx5_send_ops=). The last three serve raw handles only."""

    NONE = 0
    INTERLEAVED_LAYOUT = 1
    LIST_LAYOUT = 2
    CONFIGURE_KEY = 4
    RAW_WQE = 8
    MEMCPY = 16


class ContextFlags(Flags):
    """mlx5dv_context_flags."""

    CQE_V1 = 1
    MPW_ALLOWED = 4
    ENHANCED_MPW = 8
    CQE_128B_COMP = 16
    CQE_128B_PAD = 32
    PACKET_BASED_CREDIT_MODE = 64
    REAL_TIME_TS = 128
    BLUEFLAME = 256


@dataclass(frozen=True)
class Capabilities:
    """From mlx5dv_query_device(3)."""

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
        """Of the latest layout, in bytes."""
        return self.remote().length

    def slice(self, offset: int = 0, length: int | None = None) -> Slice:
        """A part of it, as the local side of work."""
        return _native.key_slice(self, offset, length)

    def remote(self, offset: int = 0, length: int | None = None) -> RemoteBuffer:
        """What a peer needs to reach it, or a part of it."""
        return _native.granted(self).slice(offset, length)

    def _details(self) -> str:
        return f"size={self.size}"
