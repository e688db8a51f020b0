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
    """Which verbs libraries serve this process. The last three are the software NIC with that default device."""

    AUTOMATIC = enum.auto()
    HARDWARE = enum.auto()
    SOFTWARE = enum.auto()
    GENERIC = enum.auto()
    MLX5 = enum.auto()
    EFA = enum.auto()


class Access(Flags):
    """What may be done to memory besides reading it locally. Remote writes and atomics imply LOCAL_WRITE."""

    NONE = 0
    LOCAL_WRITE = 1
    REMOTE_WRITE = 2
    REMOTE_READ = 4
    REMOTE_ATOMIC = 8
    BIND_WINDOWS = 16
    ON_DEMAND = 64
    RELAXED_ORDERING = 1 << 20


class Transport(Choice):
    """The kind of a queue pair. DC needs an mlx5 device, SRD an EFA, and RAW_PACKET an Ethernet port."""

    RC = 0
    UC = 1
    UD = 2
    XRC_INITIATOR = 3
    XRC_TARGET = 4
    DC_INITIATOR = 5
    DC_TARGET = 6
    SRD = 7
    RAW_PACKET = 8


class State(Report):
    """Of a queue pair."""

    RESET = 0
    INIT = 1
    READY_TO_RECEIVE = 2
    READY_TO_SEND = 3
    SEND_DRAINED = 4
    SEND_ERROR = 5
    ERROR = 6


class Status(Report):
    """How a request ended."""

    SUCCESS = 0
    LOCAL_LENGTH_ERROR = 1
    LOCAL_OPERATION_ERROR = 2
    LOCAL_PROTECTION_ERROR = 4
    FLUSHED = 5
    BIND_ERROR = 6
    BAD_RESPONSE = 7
    LOCAL_ACCESS_ERROR = 8
    REMOTE_INVALID_REQUEST = 9
    REMOTE_ACCESS_ERROR = 10
    REMOTE_OPERATION_ERROR = 11
    RETRIES_EXCEEDED = 12
    RNR_RETRIES_EXCEEDED = 13
    REMOTE_INVALID_DESTINATION = 15
    REMOTE_ABORT = 16
    FATAL_ERROR = 19
    RESPONSE_TIMEOUT = 20
    GENERAL_ERROR = 21


class Opcode(Report):
    """What a completion is of. RECEIVE_WRITE is a peer's write with an immediate."""

    SEND = 0
    WRITE = 1
    READ = 2
    COMPARE_SWAP = 3
    FETCH_ADD = 4
    BIND = 5
    INVALIDATE = 6
    SEGMENTED_SEND = 7
    RECEIVE = 128
    RECEIVE_WRITE = 129
    LAYOUT = 135
