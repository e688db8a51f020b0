"""Names the argument of the wrong type that has made a call fail.

Most calls hand their arguments straight to the native module, whose refusal would speak of its own parameters. So once
a public call has failed, and only then, its arguments are compared with its annotations.
"""

import enum
import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

from anyverbs._buffers import SupportsDLPack

_MISTAKES = (TypeError, AttributeError, ValueError)
_WORDS = {types.NoneType: "None", SupportsDLPack: "an array", int: "an integer", float: "a number"}


def name_wrong_arguments(*modules: types.ModuleType) -> None:
    """Wraps the public functions and methods of the modules, where they are defined too."""
    for module in modules:
        for name in module.__all__:
            member = getattr(module, name)
            if inspect.isfunction(member):
                guarded = _guard(member)
                for home in module, sys.modules[member.__module__]:
                    setattr(home, name, guarded)
            elif inspect.isclass(member) and not issubclass(member, enum.Enum | BaseException | tuple):
                _guard_methods(member)


def _guard_methods(kind: type) -> None:
    for name, member in list(vars(kind).items()):
        if name.startswith("_") and name != "__init__":
            continue
        if inspect.isfunction(member):
            setattr(kind, name, _guard(member))
        elif isinstance(member, staticmethod | classmethod) and inspect.isfunction(member.__func__):
            setattr(kind, name, type(member)(_guard(member.__func__)))


def _guard(function: Callable[..., Any]) -> Callable[..., Any]:
    if hasattr(function, "__wrapped__") or not function.__annotations__.keys() - {"return", "timeout"}:
        return function

    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except _MISTAKES as error:
            _blame(function, arguments, keywords, error)
            raise

    async def call_async(*arguments: Any, **keywords: Any) -> Any:
        try:
            return await function(*arguments, **keywords)
        except _MISTAKES as error:
            _blame(function, arguments, keywords, error)
            raise

    return functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)


def _blame(
    function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any], error: Exception
) -> None:
    try:
        given = inspect.signature(function).bind(*arguments, **keywords).arguments
        hints = typing.get_type_hints(function)
    except (TypeError, NameError):  # Python has said what is missing or surplus.
        return
    for name, value in given.items():
        if name not in hints or any(_fits(value, kind) for kind in _choices(hints[name])):
            continue
        text, actual = str(error), type(value).__name__
        if isinstance(error, TypeError) and re.search(rf"not {re.escape(actual)}\b", text):  # It may give a remedy.
            if re.match(rf"{name}\b", text):
                return
            raise TypeError(f"{name}: {text}") from None
        raise TypeError(f"{name} must be {_describe(hints[name])}, not {actual}") from None


def _choices(hint: Any) -> Iterator[Any]:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        yield from (typing.get_origin(kind) or kind for kind in typing.get_args(hint))
    else:
        yield typing.get_origin(hint) or hint


def _fits(value: Any, kind: Any) -> bool:
    """In doubt it does, so that no other error is hidden."""
    if kind is SupportsDLPack:
        return hasattr(value, "__dlpack__")
    if kind is memoryview:
        try:
            memoryview(value).release()
        except (TypeError, ValueError, BufferError) as error:
            return not isinstance(error, TypeError)
        return True
    if kind is Any or not isinstance(kind, type) or kind is bool:
        return True
    if issubclass(kind, enum.StrEnum):
        return isinstance(value, str)
    if issubclass(kind, int | float):
        return hasattr(value, "__float__" if kind is float else "__index__")
    return isinstance(value, kind)


def _describe(hint: Any) -> str:
    def word_for(kind: type) -> str:
        article = "an" if kind.__name__[0] in "AEIOU" else "a"
        return "bytes" if kind in (bytes, bytearray, memoryview) else _WORDS.get(kind, f"{article} {kind.__name__}")

    *others, last = dict.fromkeys(map(word_for, _choices(hint)))
    return f"{', '.join(others)} or {last}" if others else last
