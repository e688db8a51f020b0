"""Host names. They are looked up here, because the native module would hold the GIL meanwhile."""

import errno
import ipaddress
import socket
from typing import NamedTuple

from anyverbs._errors import Error


class SocketAddress(NamedTuple):
    """A numeric host, which is empty if there is no address yet, and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_numeric(host: str) -> bool:
    if not isinstance(host, str):
        hint = f". For a port, write port={host}" if isinstance(host, int) else ""
        raise TypeError(f"host must be a str, not {type(host).__name__}{hint}")
    try:
        ipaddress.ip_address(host or "::")
    except ValueError:
        return False
    return True


def look_up(host: str) -> str:
    """IPv4 comes first, since that is what a listener with an empty host takes."""
    if is_numeric(host):
        return host
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise Error(errno.EHOSTUNREACH, "getaddrinfo", f"{host!r} has no address: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


async def look_up_async(host: str) -> str:
    import asyncio

    return host if is_numeric(host) else await asyncio.to_thread(look_up, host)
