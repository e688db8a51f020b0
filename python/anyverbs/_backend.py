"""Which verbs libraries serve this process: the system's rdma-core, or the software NIC."""

from anyverbs import _native
from anyverbs._enums import Backend


def use(backend: Backend | str) -> None:
    """Demands a backend, in place of the variable ANYVERBS_BACKEND. A name may be in any letter case.

    Raises UnsupportedError if it cannot be had, and EBUSY for a change between hardware and software while any object
    is open.
    """
    _native.use_backend(backend)


def backend() -> Backend:
    """What is in use: HARDWARE, SOFTWARE, or the profile that was demanded. Loads it if nothing has yet."""
    return Backend(_native.backend())


def join_fabric(name: str) -> None:
    """Moves this process to another fabric of the software NIC. Only processes of one fabric reach each other.

    Raises EBUSY while the process has queue pairs, shared receive queues or ids, and UnsupportedError on hardware.
    """
    _native.join_fabric(name)
