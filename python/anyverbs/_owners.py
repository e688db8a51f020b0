"""Giving native objects their Python classes, and finding them again."""

import dataclasses
import weakref
from typing import Any, TypeVar

from anyverbs._native import Owner

T = TypeVar("T", bound=Owner)

_by_handle: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()


def adopt(kind: type[T], native: Owner) -> T:
    """Makes a `kind` around a native object, without running its constructor."""
    owner = kind.__new__(kind)
    base: Any = next(base for base in kind.__mro__ if base.__module__ == Owner.__module__)
    base.__init__(owner, native)
    return owner


def remember(owner: T) -> T:
    """For the kinds that events name by their C handle."""
    _by_handle[owner.raw] = owner
    return owner


def find(handle: int) -> Any:
    owner = _by_handle.get(handle)
    return None if owner is None or owner.closed else owner


def fields_of(value: Any, kind: type, name: str) -> dict[str, Any]:
    """A dataclass, as the dict that the native module takes."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be of the type {kind.__name__}, not {type(value).__name__}")
    items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(kind))
    return {key: getattr(item, "packed", item) for key, item in items}
