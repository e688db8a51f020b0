"""TCP ports for servers on this host."""

import socket
from pathlib import Path

LOOPBACK = "127.0.0.1"
_LISTEN_STATE = "0A"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    """Asks the kernel, because these servers would take a trial connection for their one client."""
    tables = [table for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if table.exists()]
    sockets = (line.split() for table in tables for line in table.read_text().splitlines()[1:])
    return any(fields[1].endswith(f":{port:04X}") and fields[3] == _LISTEN_STATE for fields in sockets)
