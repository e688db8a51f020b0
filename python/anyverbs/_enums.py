"""Named values. The numbers are those of the C ABI."""

import enum
import errno
from typing import Any, Self


def _format(member: int, format_spec: str) -> str:
    """By name, also in a column of some width, unless a kind of number is asked for."""
    return format(int(member) if format_spec.endswith(tuple("bdnoxX")) else repr(member), format_spec)


class Choice(enum.IntEnum):
    """An option, which may also be given by name, in any letter case."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"

    __str__ = __repr__
    __format__ = _format

    @classmethod
    def of(cls, value: "Self | str") -> Self:
        """The member with that value or name."""
        for member in cls:
            if member == value or (isinstance(value, str) and member.name == value.upper().replace("-", "_")):
                return member
        from anyverbs._errors import InvalidArgumentError

        names = ", ".join(member.name.lower() for member in cls)
        raise InvalidArgumentError(errno.EINVAL, cls.__name__, f"{value!r} is not one of {names}")


class Report(Choice):
    """What a device reports. It may know values that have no name here."""

    @classmethod
    def _missing_(cls, value: Any) -> Self | None:
        if not isinstance(value, int):
            return None
        member = int.__new__(cls, value)
        member._name_, member._value_ = f"UNKNOWN_{value}", value
        return member


class Flags(enum.IntFlag):
    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}" if self.name else f"{type(self).__name__}({self.value:#x})"

    __str__ = __repr__
    __format__ = _format


class Backend(enum.StrEnum):
    """Which verbs libraries serve this process."""

    AUTOMATIC = enum.auto()
    """Hardware if the system's rdma-core lists a device, and otherwise the software NIC."""
    HARDWARE = enum.auto()
    """The system's rdma-core, whatever its devices are."""
    SOFTWARE = enum.auto()
    """The software NIC, with its first device as the default."""
    GENERIC = enum.auto()
    """The software NIC, with its generic device as the default."""
    MLX5 = enum.auto()
    """The software NIC, with its ConnectX-like device as the default."""
    EFA = enum.auto()
    """The software NIC, with its EFA-like device as the default."""


class Access(Flags):
    """What may be done to memory besides reading it locally. Remote writes and atomics imply LOCAL_WRITE."""

    NONE = 0
    """The local device may only read the memory."""
    LOCAL_WRITE = 1
    """The local device may write it, as a receive or a read does."""
    REMOTE_WRITE = 2
    """A peer that has the key may write it."""
    REMOTE_READ = 4
    """A peer that has the key may read it."""
    REMOTE_ATOMIC = 8
    """A peer that has the key may apply atomic operations to it."""
    BIND_WINDOWS = 16
    """A MemoryWindow may be bound to it."""
    ON_DEMAND = 64
    """The device finds its pages as it uses them, so registering pins nothing."""
    RELAXED_ORDERING = 1 << 20
    """The device may write its bytes in any order."""


class Transport(Choice):
    """The kind of a queue pair. DC needs an mlx5 device, SRD an EFA, and RAW_PACKET an Ethernet port."""

    RC = 0
    """Reliable connected: one peer, with ordered sends, reads, writes and atomics."""
    UC = 1
    """Unreliable connected: one peer, with sends and writes that may be lost."""
    UD = 2
    """Unreliable datagram: sends of at most one MTU to any peer, which may be lost."""
    XRC_INITIATOR = 3
    """The sending side of extended RC, which reaches many shared receive queues through one connection."""
    XRC_TARGET = 4
    """The receiving side of extended RC."""
    DC_INITIATOR = 5
    """The sending side of the dynamically connected transport: it is reliable, and each request names its peer."""
    DC_TARGET = 6
    """The receiving side of the dynamically connected transport."""
    SRD = 7
    """Scalable reliable datagram: each request names its peer, and they arrive in any order."""
    RAW_PACKET = 8
    """Whole Ethernet frames."""


class State(Report):
    """The state of a queue pair, as in ibv_qp_state."""

    RESET = 0
    """It holds no work and takes none."""
    INIT = 1
    """It takes receives, but no message reaches it yet."""
    READY_TO_RECEIVE = 2
    """RTR: it receives, but cannot send yet."""
    READY_TO_SEND = 3
    """RTS: it sends and receives."""
    SEND_DRAINED = 4
    """SQD: it finishes the sends that have begun, and starts no others."""
    SEND_ERROR = 5
    """SQE: a send of an unreliable transport has failed. Later sends are flushed, and receives go on."""
    ERROR = 6
    """It has stopped, and all its work completes as FLUSHED."""


class Status(Report):
    """How a request ended."""

    SUCCESS = 0
    LOCAL_LENGTH_ERROR = 1
    """The message is longer than the receive, or than the transport allows."""
    LOCAL_OPERATION_ERROR = 2
    """The local queue pair cannot carry out this request."""
    LOCAL_PROTECTION_ERROR = 4
    """A local buffer lies outside its region, or the region lacks the right."""
    FLUSHED = 5
    """The queue pair went to an error state first. Look for an earlier failure."""
    BIND_ERROR = 6
    """A memory window could not be bound."""
    BAD_RESPONSE = 7
    """The peer's answer does not fit the request."""
    LOCAL_ACCESS_ERROR = 8
    """A peer's write with an immediate was refused access to memory here."""
    REMOTE_INVALID_REQUEST = 9
    """The peer found the request invalid, for example a message that is longer than its receive."""
    REMOTE_ACCESS_ERROR = 10
    """The remote key is wrong, lacks the right, or does not cover the range."""
    REMOTE_OPERATION_ERROR = 11
    """The peer failed for a reason of its own, for example a bad buffer in its receive."""
    RETRIES_EXCEEDED = 12
    """The peer never answered. It may be gone, not ready, or connected with other attributes."""
    RNR_RETRIES_EXCEEDED = 13
    """The peer had no receive posted, at every try. RNR means "receiver not ready"."""
    REMOTE_INVALID_DESTINATION = 15
    """On SRD, the peer has no such queue pair, or that has another key."""
    REMOTE_ABORT = 16
    """The peer abandoned the operation."""
    FATAL_ERROR = 19
    """The device has failed."""
    RESPONSE_TIMEOUT = 20
    """The peer's response did not come in time."""
    GENERAL_ERROR = 21
    """A failure that no other status describes."""


class Opcode(Report):
    """The kind of request that a completion reports."""

    SEND = 0
    WRITE = 1
    READ = 2
    COMPARE_SWAP = 3
    FETCH_ADD = 4
    BIND = 5
    """The binding of a MemoryWindow."""
    INVALIDATE = 6
    """The revoking of a local key."""
    SEGMENTED_SEND = 7
    """A raw packet that the device cut into TCP segments."""
    RECEIVE = 128
    RECEIVE_WRITE = 129
    """A peer's write with an immediate."""
    LAYOUT = 135
    """The setting of an mlx5.IndirectKey's layout."""
