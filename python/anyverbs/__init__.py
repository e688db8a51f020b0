"""RDMA from Python: on hardware where there is some, and otherwise on a software NIC that needs no set-up.

listen() and connect() give a Connection, with messages and one-sided reads, writes and atomics. Below that are the
connection manager in `cm`, and the verbs: Device, ProtectionDomain, MemoryRegion, CompletionQueue, QueuePair and Work.

Every wait takes a timeout in seconds, where None is for ever; releases the GIL; answers Ctrl-C; and has a twin for
asyncio whose name ends in _async.
"""

import sys

from anyverbs import _once  # isort: skip
from anyverbs import _arguments, _native, cm, efa, ethernet, mlx5, triggered
from anyverbs._addresses import Address, AddressHandle, Path, Route
from anyverbs._attributes import (
    Atomics,
    DeviceAttributes,
    DeviceFlags,
    DeviceInfo,
    GidEntry,
    GidType,
    LinkLayer,
    NodeType,
    PortAttributes,
    PortFlags,
    PortState,
    TransportType,
)
from anyverbs._backend import backend, join_fabric, use
from anyverbs._batches import Transfer
from anyverbs._buffers import Buffer
from anyverbs._completions import CompletionChannel, CompletionQueue
from anyverbs._connection import Connection
from anyverbs._devices import Device, DeviceEvent, DeviceEventType, ProtectionDomain, ThreadDomain, XrcDomain, devices
from anyverbs._endpoint import (
    AddressTable,
    Endpoint,
    EndpointAddress,
    EndpointEvent,
    EndpointLimits,
    EndpointType,
    OperationKind,
)
from anyverbs._enums import Access, Backend, Opcode, State, Status, Transport
from anyverbs._errors import (
    ClosedError,
    DisconnectedError,
    Error,
    InvalidArgumentError,
    RefusedError,
    ResourceError,
    TimedOutError,
    UnsupportedError,
    UnusableBufferError,
    WorkError,
)
from anyverbs._faults import Fault
from anyverbs._hosts import SocketAddress
from anyverbs._listener import Listener, connect, connect_async, listen
from anyverbs._memory import DeviceMemory, Local, MemoryPool, MemoryRegion, MemoryWindow
from anyverbs._native import Completion, Owner, Receive, RemoteBuffer, Slice, Work
from anyverbs._queue_pairs import (
    QueuePair,
    QueuePairAttributes,
    QueuePairOptions,
    SharedReceiveQueue,
    SharedReceiveQueueAttributes,
)
from anyverbs._tensors import RemoteTensor, RemoteTensors, Tensors

__version__ = _native.version()

__all__ = [
    "Access",
    "Address",
    "AddressHandle",
    "AddressTable",
    "Atomics",
    "Backend",
    "Buffer",
    "ClosedError",
    "Completion",
    "CompletionChannel",
    "CompletionQueue",
    "Connection",
    "Device",
    "DeviceAttributes",
    "DeviceEvent",
    "DeviceEventType",
    "DeviceFlags",
    "DeviceInfo",
    "DeviceMemory",
    "DisconnectedError",
    "Endpoint",
    "EndpointAddress",
    "EndpointEvent",
    "EndpointLimits",
    "EndpointType",
    "Error",
    "Fault",
    "GidEntry",
    "GidType",
    "InvalidArgumentError",
    "LinkLayer",
    "Listener",
    "Local",
    "MemoryPool",
    "MemoryRegion",
    "MemoryWindow",
    "NodeType",
    "Opcode",
    "OperationKind",
    "Owner",
    "Path",
    "PortAttributes",
    "PortFlags",
    "PortState",
    "ProtectionDomain",
    "QueuePair",
    "QueuePairAttributes",
    "QueuePairOptions",
    "Receive",
    "RefusedError",
    "RemoteBuffer",
    "RemoteTensor",
    "RemoteTensors",
    "ResourceError",
    "Route",
    "SharedReceiveQueue",
    "SharedReceiveQueueAttributes",
    "Slice",
    "SocketAddress",
    "State",
    "Status",
    "Tensors",
    "ThreadDomain",
    "TimedOutError",
    "Transfer",
    "Transport",
    "TransportType",
    "UnsupportedError",
    "UnusableBufferError",
    "Work",
    "WorkError",
    "XrcDomain",
    "backend",
    "cm",
    "connect",
    "connect_async",
    "devices",
    "efa",
    "ethernet",
    "join_fabric",
    "listen",
    "mlx5",
    "triggered",
    "use",
]

_arguments.name_wrong_arguments(sys.modules[__name__], cm, efa, ethernet, mlx5, triggered)
_once.remember()
