"""The Python functions that the native module calls. It imports this while it loads, so this cannot import it."""

from collections.abc import Iterable
from typing import Any

from anyverbs._buffers import export_tensor, has_objects, refuse_buffer
from anyverbs._enums import Opcode, Status
from anyverbs._errors import Error, make_error
from anyverbs._storage import hold_storage
from anyverbs._waiting import wake

__all__ = ["Opcode", "Status", "export_tensor", "has_objects", "hold_storage", "make_error", "refuse_buffer", "wake"]


def close(owner: Any) -> None:
    owner.close()


def list_requests(requests: Iterable[object]) -> list[object]:
    if not isinstance(requests, Iterable):
        raise TypeError(f"requests must be a Work, a Receive, or many of one kind, not {type(requests).__name__}")
    return list(requests)


def describe(owner: Any) -> str:
    try:
        details = "closed" if owner.closed else getattr(owner, "_details", str)()
    except Error:
        details = ""
    return f"<{type(owner).__name__} {details}".rstrip() + ">"


def describe_request(kind: str, length: int, identity: object) -> str:
    return (
        f"<{kind}" + (f" length={length}" if length else "") + ("" if identity is None else f" id={identity!r}") + ">"
    )


def describe_completion(completion: Any) -> str:
    words = [completion.opcode.name if completion.ok else completion.status.name]
    for name in ("id", "length", "immediate", "invalidated_key") if completion.ok else ("id",):
        if (value := getattr(completion, name)) is not None:
            words.append(f"{name}={value!r}")
    return f"<Completion {' '.join(words)}>"
