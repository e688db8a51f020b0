"""What counts as a buffer, and why some are refused."""

import errno
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias

from anyverbs._errors import UnusableBufferError


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


if TYPE_CHECKING:
    from typing_extensions import Buffer as SupportsBuffer
else:
    SupportsBuffer = bytes | bytearray | memoryview

Buffer: TypeAlias = SupportsBuffer | SupportsDLPack
"""Any object with the buffer protocol or DLPack whose elements fill one range of memory, with its axes in any order."""

_REFUSALS = {
    "strided": "is strided: its elements are not contiguous in memory. Copy it with numpy.ascontiguousarray() or "
    "tensor.contiguous(), or register the whole array and pass a list of slices",
    "read-only": "is read-only, so it cannot be a destination. Use a bytearray or a writable array",
    "objects": "holds Python objects, whose addresses mean nothing to a peer. Use a numeric type",
    "accelerator": "is in the memory of a GPU or another accelerator, which a copy by the CPU cannot reach. Register "
    "it as a MemoryRegion, or move it to the host first, as with tensor.cpu()",
    "unreachable": "is in the memory of a GPU that this device cannot reach. For a card, load the nvidia-peermem "
    "module. Or use MemoryRegion.from_dmabuf(), or move it to the host first, as with tensor.cpu()",
    "copied": "gave a copy of itself through DLPack, so transfers would miss it. Use an array in plain memory",
    "capsule": "gave no unused DLPack capsule of version 0 or 1 from __dlpack__(). Convert it to a NumPy array",
}


def _unusable(buffer: object, why: str) -> UnusableBufferError:
    return UnusableBufferError(errno.EFAULT, "buffer", f"this {type(buffer).__name__} {why}")


def refuse_buffer(reason: str, buffer: object) -> NoReturn:
    raise _unusable(buffer, _REFUSALS[reason])


def has_objects(buffer: object) -> bool:
    """For an array that the buffer protocol cannot describe."""
    return bool(getattr(getattr(buffer, "dtype", None), "hasobject", False))


def export_tensor(buffer: Any) -> object:
    """The DLPack capsule of an object that gave no buffer."""
    if not hasattr(buffer, "__dlpack__"):
        try:
            memoryview(buffer)
        except TypeError:
            hint = ". Encode it" if isinstance(buffer, str) else ""
            raise TypeError(
                f"expected an object with the buffer protocol or DLPack, such as bytes or an array, "
                f"not {type(buffer).__name__}{hint}"
            ) from None
        except (BufferError, ValueError) as error:
            raise _unusable(buffer, f"will not share its memory: {error}") from error
        refuse_buffer("strided", buffer)
    try:
        try:
            return buffer.__dlpack__(max_version=(1, 0), copy=False)
        except TypeError:  # From before DLPack 1.0.
            return buffer.__dlpack__()
    except (BufferError, RuntimeError) as error:
        raise _unusable(buffer, f"will not share its memory: {error}") from error
