"""What only EFA devices have. On any other device these raise UnsupportedError.

SRD is in QueuePair: see Transport.SRD.
"""

from dataclasses import dataclass

from anyverbs import _native
from anyverbs._addresses import AddressHandle
from anyverbs._attributes import convert
from anyverbs._devices import Device

__all__ = ["Capabilities", "capabilities", "handle_number", "is_supported"]


@dataclass(frozen=True)
class Capabilities:
    """The limits and features of an EFA device, from efadv_query_device(3).

    `rnr_retry` and `unsolicited_writes` say whether the matching options of QueuePair work.
    """

    max_send_depth: int
    max_receive_depth: int
    max_send_pieces: int
    max_receive_pieces: int
    max_inline_size: int
    max_rdma_size: int
    read: bool
    write: bool
    rnr_retry: bool
    unsolicited_writes: bool


def is_supported(device: Device) -> bool:
    """Whether it is an EFA device."""
    return _native.is_efa(device)


def capabilities(device: Device) -> Capabilities:
    """What this EFA device can do."""
    found = _native.efa_capabilities(device)
    return Capabilities(**convert(found, read=bool, write=bool, rnr_retry=bool, unsolicited_writes=bool))


def handle_number(handle: AddressHandle) -> int:
    """The device's number for a peer. A receive from that peer has it as Completion.source_lid."""
    return _native.efa_handle_number(handle)
