"""Named tensors, such as a model's weights: registered together, and described so that a peer can pull or push them."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from anyverbs import _native
from anyverbs._buffers import Buffer
from anyverbs._devices import ProtectionDomain
from anyverbs._enums import Access
from anyverbs._errors import Error
from anyverbs._native import Owner, RemoteBuffer

_KINDS = {**dict.fromkeys("bhilqn", "int"), **dict.fromkeys("BHILQNc", "uint"), **dict.fromkeys("efd", "float")}
_OWN_ORDER = "@=" + ("<" if sys.byteorder == "little" else ">")


@dataclass(frozen=True)
class RemoteTensor:
    """One tensor of a peer. `dtype` is spelt as NumPy and PyTorch do, such as "bfloat16". Strides are in elements."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    memory: RemoteBuffer
    access: Access


class RemoteTensors(Mapping[str, RemoteTensor]):
    """What a peer needs to reach some Tensors. Send it through a Connection, pickle it, or take bytes() of it."""

    _bytes: bytes
    _tensors: dict[str, RemoteTensor]

    def __init__(self) -> None:
        raise TypeError("a RemoteTensors comes from Tensors.remote(), receive_remote_tensors() or from_bytes()")

    @staticmethod
    def from_bytes(data: bytes | bytearray | memoryview) -> "RemoteTensors":
        """The inverse of bytes(), which gives the same bytes on every machine."""
        made = RemoteTensors.__new__(RemoteTensors)
        made._bytes = bytes(memoryview(data))
        made._tensors = {
            name: RemoteTensor(dtype, shape, strides, memory, Access(access))
            for name, dtype, shape, strides, memory, access in _native.parse_tensors(made._bytes)
        }
        return made

    def __getitem__(self, name: str) -> RemoteTensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __bytes__(self) -> bytes:
        return self._bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteTensors.from_bytes, (self._bytes,)

    def __repr__(self) -> str:
        return f"<RemoteTensors count={len(self)} size={sum(tensor.memory.length for tensor in self.values())}>"


class Tensors(Owner):
    """Registers each array or tensor of a mapping in place, and keeps them alive. `access` is that of a MemoryRegion.

    Peers can reach them only while it lives, so keep a reference.
    """

    def __init__(self, domain: ProtectionDomain, tensors: Mapping[str, Buffer], access: Access | None = None) -> None:
        _ = domain.device  # Even with no tensor, it must be a domain, and open.
        super().__init__(_native.create_tensors())
        try:
            for name, tensor in tensors.items():
                self._add(domain, name, tensor, access)
        except BaseException:
            self.close()
            raise

    def remote(self) -> RemoteTensors:
        """Their description, for a peer."""
        _ = self.raw  # It raises if they are closed.
        return self._remote

    @cached_property
    def _remote(self) -> RemoteTensors:
        """A mapping that is registered for one call never needs it."""
        return RemoteTensors.from_bytes(_native.describe_tensors(self))

    def _add(self, domain: ProtectionDomain, name: str, tensor: Any, access: Access | None) -> None:
        if not isinstance(name, str):
            raise TypeError(f"the name of a tensor must be a str, not {name!r}")
        if getattr(tensor, "requires_grad", False):  # A parameter refuses DLPack, and this shares its memory.
            tensor = tensor.detach()
        try:
            _native.add_tensor(self, domain, name, tensor, _type_of(tensor), access)
        except Error as error:
            error.cause = f"tensor {name!r}: {error.cause}"
            raise
        except TypeError as error:
            raise TypeError(f"tensor {name!r}: {error}") from None

    def _details(self) -> str:
        return f"count={len(self._remote)}"


def _type_of(tensor: Any) -> str | None:
    """None leaves it to DLPack."""
    if hasattr(tensor, "__array_interface__") and hasattr(tensor, "dtype"):
        return str(tensor.dtype)
    try:
        view = memoryview(tensor)
    except (TypeError, ValueError, BufferError):
        return None
    with view:
        code = view.format.lstrip(_OWN_ORDER)
        return f"{_KINDS[code]}{8 * view.itemsize}" if code in _KINDS else "bool" if code == "?" else code
