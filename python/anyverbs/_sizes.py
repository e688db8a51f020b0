"""Sizes as people write them."""

import errno
import re
from typing import TypeAlias

from anyverbs._errors import InvalidArgumentError

Size: TypeAlias = int | str
"""A number of bytes, or a text such as "4096", "4K", "4 KiB" or "1.5mb". K, M, G and T are powers of 1024."""

_SPELLING = re.compile(r"\s*(\d{1,20})(?:\.(\d{1,20}))?\s*(?:([kmgt])i?)?b?\s*", re.ASCII | re.IGNORECASE)


def in_bytes(size: Size, name: str) -> int:
    """Anything but a text is left for the native module to check."""
    if not isinstance(size, str):
        return size
    if found := _SPELLING.fullmatch(size):
        whole, decimals, unit = found.groups("")
        count, rest = divmod(int(whole + decimals) << 10 * " kmgt".index(unit.lower()), 10 ** len(decimals))
        if rest == 0:
            return int(count)
    raise InvalidArgumentError(
        errno.EINVAL, name, f"{size!r} is not a whole number of bytes. Write 4096, '4K' or '4MiB'"
    )
