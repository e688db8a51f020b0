"""Making connections."""

import errno
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from anyverbs import _native
from anyverbs._attributes import DeviceInfo
from anyverbs._connection import Connection, make_connection
from anyverbs._devices import Device
from anyverbs._errors import InvalidArgumentError
from anyverbs._hosts import SocketAddress, look_up, look_up_async
from anyverbs._native import Owner
from anyverbs._owners import adopt
from anyverbs._sizes import Size, in_bytes
from anyverbs._waiting import deadline_after, wait, wait_async

Devices: TypeAlias = str | Device | DeviceInfo | Iterable[str | Device | DeviceInfo] | None

_SEND_BUFFER, _RECEIVE_BUFFER, _LINGER, _PEER_TIMEOUT = _native.connection_defaults()


class Listener(Owner):
    """Accepts connections, as a listening socket does. listen() makes one."""

    _linger: float | None

    def __init__(self) -> None:
        raise TypeError("a Listener comes from anyverbs.listen()")

    def accept(self, timeout: float | None = None) -> Connection:
        """Waits for the next connection."""
        return wait("Listener.accept", self, self._try_accept, timeout)

    async def accept_async(self, timeout: float | None = None) -> Connection:
        """accept(), for asyncio."""
        return await wait_async("Listener.accept", self, self._try_accept, timeout)

    def fileno(self) -> int:
        """A descriptor that is readable while a request waits."""
        return _native.descriptor(self)

    @property
    def local_address(self) -> SocketAddress:
        """Its host and port."""
        return SocketAddress(*_native.local_address(self))

    def _try_accept(self) -> Connection | None:
        found = _native.try_accept(self)
        return None if found is None else make_connection(found, self._linger)

    def _details(self) -> str:
        return str(self.local_address)


def listen(
    host: str = "",
    port: int = 0,
    *,
    send_buffer: Size = _SEND_BUFFER,
    receive_buffer: Size = _RECEIVE_BUFFER,
    linger: float | None = _LINGER,
    devices: Devices = None,
    peer_timeout: float | None = _PEER_TIMEOUT,
) -> Listener:
    """Starts to listen for connections. The options are those of connect().

    An empty host is every IPv4 address, and port 0 is any free port.
    """
    options = _options(send_buffer, receive_buffer, linger, devices, peer_timeout)
    listener = adopt(Listener, _native.listen(look_up(host), port, options))
    listener._linger = linger
    return listener


def connect(
    host: str,
    port: int,
    timeout: float | None = None,
    *,
    send_buffer: Size = _SEND_BUFFER,
    receive_buffer: Size = _RECEIVE_BUFFER,
    linger: float | None = _LINGER,
    devices: Devices = None,
    peer_timeout: float | None = _PEER_TIMEOUT,
) -> Connection:
    """Connects to a listener, and returns when that has accepted.

    An empty host is this machine. Raises RefusedError if nobody listens.

    send_buffer: send() waits while this many bytes of large messages are on their way.
    receive_buffer: a side that waits to send takes in up to this many bytes, so that both can send before they receive.
    linger: how many seconds closing waits for what was sent to arrive.
    devices: a device or up to 8, or their names. Each is joined to the one in the same place of the peer's list. Large
        transfers are spread over those rails, and survive the loss of all but one.
    peer_timeout: within how many seconds a peer that has died or is cut off is noticed. With None it may never be.
    """
    options = _options(send_buffer, receive_buffer, linger, devices, peer_timeout)
    with _connecting(look_up(host), port, options, linger) as connection:
        connection._wait("connect", timeout, _native.try_establish)
    return connection


async def connect_async(
    host: str,
    port: int,
    timeout: float | None = None,
    *,
    send_buffer: Size = _SEND_BUFFER,
    receive_buffer: Size = _RECEIVE_BUFFER,
    linger: float | None = _LINGER,
    devices: Devices = None,
    peer_timeout: float | None = _PEER_TIMEOUT,
) -> Connection:
    """connect(), for asyncio."""
    options = _options(send_buffer, receive_buffer, linger, devices, peer_timeout)
    with _connecting(await look_up_async(host), port, options, linger) as connection:
        await connection._wait_async("connect", timeout, _native.try_establish)
    return connection


@contextmanager
def _connecting(host: str, port: int, options: tuple[Any, ...], linger: float | None) -> Iterator[Connection]:
    connection = make_connection(_native.start_connect(host, port, options), linger)
    try:
        yield connection
    except BaseException:
        Owner.close(connection)
        raise


def _options(
    sends: Size, receives: Size, linger: float | None, devices: Devices, peer_timeout: float | None
) -> tuple[Any, ...]:
    deadline_after(linger, "linger")
    deadline_after(peer_timeout, "peer_timeout")
    patience = math.inf if peer_timeout is None else float(peer_timeout)
    return in_bytes(sends, "send_buffer"), in_bytes(receives, "receive_buffer"), _names_of(devices), patience


def _names_of(devices: Devices) -> list[str]:
    if devices is None:
        return []
    if isinstance(devices, str):
        return devices.replace(",", " ").split() or [""]
    if isinstance(devices, Device | DeviceInfo):
        return [(devices.info if isinstance(devices, Device) else devices).name]
    if not isinstance(devices, Iterable) or isinstance(devices, bytes):
        raise TypeError(f"devices must be a name, a Device or a list of them, not {type(devices).__name__}")
    if names := [name for device in devices for name in _names_of(device)]:
        return names
    raise InvalidArgumentError(errno.EINVAL, "devices", "the list is empty. Give at least one, or None")
