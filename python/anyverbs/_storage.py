"""Keeps memory in place where its owner could free it in spite of the buffer protocol or DLPack."""

import os
import threading
import weakref
from contextlib import suppress
from typing import Any, ClassVar


class _Claim:
    """While a storage has claims, another owns its memory and it has only a view of that.

    So whatever gives the storage other memory releases only the view. Its address never changes.
    """

    _lock = threading.RLock()
    # Both are by a storage's id and address.
    _counts: ClassVar[dict[tuple[int, int], int]] = {}
    _owners: ClassVar[dict[tuple[int, int], Any]] = {}

    def __init__(self, storage: Any) -> None:
        self._storage, self._key = storage, (id(storage), storage.data_ptr())
        with self._lock:
            self._counts[self._key] = self._counts.get(self._key, 0) + 1
            if self._key not in self._owners:
                owner = storage[:]
                view = owner[:]
                storage._swap_data_ptr_(owner)
                storage._swap_data_ptr_(view)
                self._owners[self._key] = owner

    def __del__(self) -> None:
        with self._lock:
            self._counts[self._key] -= 1
            if self._counts[self._key]:
                return
            del self._counts[self._key]
            owner = self._owners.pop(self._key, None)
            if owner is not None and owner.data_ptr() == self._storage.data_ptr():
                self._storage._swap_data_ptr_(owner)
                # It now has the view, which refers to itself. Its new() would crash if it has no allocator.
                owner._swap_data_ptr_(type(owner)())


os.register_at_fork(after_in_child=lambda: setattr(_Claim, "_lock", threading.RLock()))


def _hold_tensor(tensor: Any, on_host: bool) -> object:
    """DLPack holds the tensor, which can be given another storage, and the storage other memory."""
    storage = tensor.untyped_storage()
    if not on_host or not storage.nbytes():
        return storage
    # Shared memory is known as such by its deleter, and so must keep that. Like a GPU's, it cannot be claimed.
    if hasattr(storage, "_swap_data_ptr_") and not storage.is_shared():
        return _Claim(storage)
    with suppress(RuntimeError):  # There is no NumPy.
        tensor.new_empty(0).byte().set_(storage).numpy()  # A storage that has been exported is never resized.
    return storage


def hold_storage(buffer: Any, on_host: bool) -> list[object]:
    """What must live as long as the memory is used: something for the buffer, and for each that it is a view of."""
    held: list[object] = []
    while buffer is not None:
        if hasattr(buffer, "untyped_storage"):
            return [*held, _hold_tensor(buffer, on_host)]
        if isinstance(buffer, memoryview):
            buffer = buffer.obj
        elif hasattr(buffer, "__array_struct__") and type(buffer).__weakrefoffset__:
            held.append(weakref.ref(buffer))  # NumPy then refuses to resize it, even with refcheck=False.
            buffer = getattr(buffer, "base", None)
        else:
            break
    return held
