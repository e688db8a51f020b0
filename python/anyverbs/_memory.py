"""Registered memory."""

from collections.abc import Sequence
from typing import TypeAlias

from anyverbs import _native
from anyverbs._buffers import Buffer
from anyverbs._devices import Device, ProtectionDomain
from anyverbs._enums import Access
from anyverbs._native import Owner, RemoteBuffer, Slice, Work
from anyverbs._owners import adopt
from anyverbs._sizes import Size, in_bytes


class DeviceMemory(Owner):
    """Memory on the device itself. MemoryRegion.on_device() registers it."""

    def __init__(self, device: Device, size: Size) -> None:
        super().__init__(_native.create_device_memory(device, in_bytes(size, "size")))

    @property
    def size(self) -> int:
        """Its size in bytes."""
        return _native.device_memory_size(self)

    def write(self, offset: int, source: Buffer) -> None:
        """Copies all of `source` to the device."""
        _native.write_device_memory(self, offset, source)

    def read_into(self, offset: int, into: Buffer) -> None:
        """Fills all of `into` from the device."""
        _native.read_device_memory(self, offset, into)

    def _details(self) -> str:
        return f"size={self.size}"


class MemoryRegion(_native.RegionBase):
    """Registers a dense buffer-protocol or DLPack object in place, and keeps it alive.

    By default the access is LOCAL_WRITE, or NONE for a read-only buffer. A region that is dropped or closed stays
    registered while work on it is in flight, except that close() ends one with remote rights at once. Peers can reach
    it only while it lives, so keep a reference. It has the buffer protocol and len(), and [a:b] gives a Slice.
    """

    def __init__(self, domain: ProtectionDomain, buffer: Buffer, access: Access | None = None) -> None:
        super().__init__(_native.register(domain, buffer, access))

    @staticmethod
    def allocate(domain: ProtectionDomain, size: Size, access: Access = Access.LOCAL_WRITE) -> "MemoryRegion":
        """New zeroed, page-aligned memory that is shareable: the software NIC's fastest. It holds one descriptor."""
        return adopt(MemoryRegion, _native.allocate(domain, in_bytes(size, "size"), access))

    @staticmethod
    def on_device(
        domain: ProtectionDomain, memory: DeviceMemory, access: Access = Access.LOCAL_WRITE
    ) -> "MemoryRegion":
        """Registers device memory. Its addresses start at 0."""
        return adopt(MemoryRegion, _native.register_device_memory(domain, memory, access))

    @staticmethod
    def from_dmabuf(
        domain: ProtectionDomain,
        file: int,
        size: Size,
        access: Access = Access.LOCAL_WRITE,
        *,
        offset: int = 0,
        address: int = 0,
    ) -> "MemoryRegion":
        """Registers a dma-buf, such as a GPU's memory. Its addresses start at `address`."""
        return adopt(
            MemoryRegion, _native.register_dmabuf(domain, file, offset, in_bytes(size, "size"), address, access)
        )

    @property
    def size(self) -> int:
        """Its size in bytes."""
        return self.remote().length

    @property
    def access(self) -> Access:
        """What may be done to it."""
        return Access(_native.region_access(self))

    @property
    def memory(self) -> memoryview:
        """Its bytes, with no copy. The view stays valid after the region is closed."""
        return memoryview(_native.region_memory(self))

    def slice_of(self, view: Buffer) -> Slice:
        """The slice under a contiguous view of the registered buffer, such as a row of an array."""
        return self.slice(*_native.locate(self, view))

    def remote_of(self, view: Buffer) -> RemoteBuffer:
        """What a peer needs to reach such a view."""
        return self.remote(*_native.locate(self, view))

    def _details(self) -> str:
        return f"size={self.size} access={self.access.name}"


Local: TypeAlias = MemoryRegion | Slice | Sequence[MemoryRegion | Slice] | None
"""The local memory of a request: one piece, a list or tuple of pieces, or nothing."""


class MemoryPool(Owner):
    """Carves many small buffers from a few shareable regions. A peer with the key of one can reach its neighbours."""

    def __init__(self, domain: ProtectionDomain, access: Access = Access.LOCAL_WRITE) -> None:
        super().__init__(_native.create_pool(domain, access))
        written = access & (Access.REMOTE_WRITE | Access.REMOTE_ATOMIC)
        self._access = access | Access.LOCAL_WRITE if written else access

    def allocate(self, size: Size) -> MemoryRegion:
        """A buffer that is aligned to 64 bytes and not zeroed. It goes back with its last view and its work."""
        return adopt(MemoryRegion, _native.allocate(self, in_bytes(size, "size"), self._access))


class MemoryWindow(Owner):
    """A type 2 window: remote access to a part of a region, granted and revoked through a send queue."""

    def __init__(self, domain: ProtectionDomain) -> None:
        super().__init__(_native.create_window(domain))

    def bind(self, part: MemoryRegion | Slice, access: Access, *, id: object = None, signaled: bool = True) -> Work:
        """The work that binds it, with a new key.

        The region needs Access.BIND_WINDOWS. Work.invalidate(window.remote().key) must come between two binds.
        """
        return _native.bind_window(self, part, access, id, signaled)

    def remote(self) -> RemoteBuffer:
        """What the latest bind grants."""
        return _native.granted(self)
