"""TCP ports for servers on this host."""

import contextlib
import socket
from pathlib import Path

LOOPBACK = "127.0.0.1"
_LISTEN_STATE = "0A"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def is_listening(port: int, process: int | str = "self") -> bool:
    """Asks the kernel, because these servers would take a trial connection for their one client."""
    sockets = []
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):  # There is no IPv6, or the process whose network we ask about has ended.
            sockets += [line.split() for line in Path(f"/proc/{process}/net/{table}").read_text().splitlines()[1:]]
    return any(fields[1].endswith(f":{port:04X}") and fields[3] == _LISTEN_STATE for fields in sockets)
