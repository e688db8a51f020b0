from collections.abc import Iterable
from typing import Any, Self

import anyverbs


class Owner:
    """
    The base of all that can be closed. Owners may be closed or dropped in any order: one that another needs lives on, out of sight, until that one is gone.
    """

    def __init__(self, arg: Owner, /) -> None: ...

    def close(self) -> None:
        """
        Gives the object up, and wakes all that wait on it. To use it afterwards is a ClosedError; to close it again is not.
        """

    @property
    def closed(self) -> bool:
        """Whether it has been closed."""

    @property
    def raw(self) -> int:
        """The address of the C handle, for ctypes or another extension."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *details: object) -> None: ...

    def __repr__(self) -> str: ...

def use(arg0: Owner, arg1: object, /) -> None: ...

def forget_work(arg: Owner, /) -> None: ...

class RemoteBuffer:
    """
    What a peer needs to read or write some memory. It is a plain value: send it through a Connection, pickle it, or take bytes() of it.
    """

    def __init__(self, address: int, length: int, key: int) -> None: ...

    @property
    def address(self) -> int:
        """Of its first byte, at the peer."""

    @property
    def length(self) -> int:
        """In bytes."""

    @property
    def key(self) -> int:
        """The rkey."""

    def slice(self, offset: int = 0, length: int | None = None) -> RemoteBuffer:
        """A part of it, in bytes; by default up to the end."""

    @staticmethod
    def from_bytes(data: anyverbs.Buffer) -> RemoteBuffer:
        """
        The inverse of bytes(), which gives the same 24 bytes on every machine.
        """

    def __bytes__(self) -> bytes: ...

    def __eq__(self, other: object, /) -> bool: ...

    def __hash__(self) -> int: ...

    def __reduce__(self) -> Any: ...

    def __repr__(self) -> str: ...

class Slice:
    """
    A part of a MemoryRegion, of less than 4 GiB. It keeps the region alive.
    """

    @property
    def address(self) -> int:
        """Of its first byte."""

    @property
    def length(self) -> int:
        """In bytes."""

    @property
    def key(self) -> int:
        """The lkey."""

    def slice(self, offset: int = 0, length: int | None = None) -> Slice:
        """A part of it, in bytes; by default up to the end."""

    def __repr__(self) -> str: ...

class RegionBase(Owner):
    def __init__(self, arg: Owner, /) -> None: ...

    def slice(self, offset: int = 0, length: int | None = None) -> Slice:
        """A part of it, in bytes, as the local side of work."""

    def remote(self, offset: int = 0, length: int | None = None) -> RemoteBuffer:
        """What a peer needs to reach it, or a part of it."""

def register(domain: Owner, buffer: object | None, access: object | None) -> Owner: ...

def allocate(arg0: Owner, arg1: object, arg2: object, /) -> Owner: ...

def register_device_memory(arg0: Owner, arg1: Owner, arg2: object, /) -> Owner: ...

def register_dmabuf(arg0: Owner, arg1: int, arg2: object, arg3: object, arg4: object, arg5: object, /) -> Owner: ...

def region_access(arg: Owner, /) -> int: ...

def region_memory(arg: Owner, /) -> Any: ...

def is_writable(arg: object, /) -> bool: ...

def locate(arg0: Owner, arg1: object, /) -> Any: ...

def create_pool(arg0: Owner, arg1: object, /) -> Owner: ...

def create_device_memory(arg0: Owner, arg1: object, /) -> Owner: ...

def device_memory_size(arg: Owner, /) -> int: ...

def write_device_memory(arg0: Owner, arg1: object, arg2: object, /) -> None: ...

def read_device_memory(arg0: Owner, arg1: object, arg2: object, /) -> None: ...

def create_window(arg: Owner, /) -> Owner: ...

def create_indirect_key(arg0: Owner, arg1: object, /) -> Owner: ...

def granted(arg: Owner, /) -> RemoteBuffer: ...

def key_slice(key: Owner, offset: object, length: object | None) -> Slice: ...

class Work:
    """
    A request for a send queue. It never changes, so it can be built once and posted many times.

    Its local memory is a MemoryRegion, a Slice, or a list of them; with `inline`, any small buffer. The keywords:

    id: any object. It comes back as Completion.id.
    signaled: if false, success makes no completion, and the work counts as in flight until a later one is polled.
    fenced: start only when earlier reads and atomics have finished.
    to: the destination of UD, SRD and DC work; for XRC, the number of the peer's shared receive queue.
    immediate: 32 bits for the peer's completion. A write that has them consumes a receive.
    inline: copy the bytes during the post. The limit is the queue pair's inline_size.
    solicited: wake a peer that has armed its queue for solicited work only.
    """

    @staticmethod
    def send(source: anyverbs.Local | anyverbs.Buffer | None = None, *, id: object | None = None, signaled: bool = True, fenced: bool = False, to: anyverbs.AddressHandle | int | None = None, immediate: int | None = None, inline: bool = False, solicited: bool = False, invalidate: int | None = None) -> Work:
        """
        A message for the peer's next Receive. `invalidate` revokes one of the peer's keys.
        """

    @staticmethod
    def write(source: anyverbs.Local | anyverbs.Buffer | None, target: RemoteBuffer, *, id: object | None = None, signaled: bool = True, fenced: bool = False, to: anyverbs.AddressHandle | int | None = None, immediate: int | None = None, inline: bool = False, solicited: bool = False) -> Work:
        """Copies all of `source` to the start of `target`."""

    @staticmethod
    def read(into: anyverbs.Local, source: RemoteBuffer, *, id: object | None = None, signaled: bool = True, fenced: bool = False, to: anyverbs.AddressHandle | int | None = None) -> Work:
        """Fills all of `into` from the start of `source`."""

    @staticmethod
    def fetch_add(old: anyverbs.MemoryRegion | Slice, word: RemoteBuffer, addend: int, *, id: object | None = None, signaled: bool = True, fenced: bool = False, to: anyverbs.AddressHandle | int | None = None) -> Work:
        """
        Adds to the aligned 8 bytes at `word`, and stores their former value in `old`.
        """

    @staticmethod
    def compare_swap(old: anyverbs.MemoryRegion | Slice, word: RemoteBuffer, expected: int, desired: int, *, id: object | None = None, signaled: bool = True, fenced: bool = False, to: anyverbs.AddressHandle | int | None = None) -> Work:
        """
        Replaces the aligned 8 bytes at `word` if they are `expected`, and stores their former value in `old`.
        """

    @staticmethod
    def invalidate(key: int, *, id: object | None = None, signaled: bool = True, fenced: bool = False) -> Work:
        """Revokes the key of a local window or indirect key."""

    @property
    def id(self) -> Any:
        """What its completion will carry."""

    def __repr__(self) -> str: ...

class Receive:
    """
    Room for one message, which can be posted many times. `id` is any object, and comes back as Completion.id. On UD the first 40 bytes take the header.
    """

    def __init__(self, into: anyverbs.Local | None = None, *, id: object | None = None) -> None: ...

    @property
    def id(self) -> Any:
        """What its completion will carry."""

    def __repr__(self) -> str: ...

def bind_window(window: object, local: object, access: object, id: object | None, signaled: bool) -> Work: ...

def set_layout(key: object, pieces: object, skips: object, rounds: object, access: object, id: object | None, signaled: bool) -> Work: ...

class Completion:
    """
    How a request ended. Of a failure, only id, status and queue_pair mean anything.
    """

    @property
    def id(self) -> Any:
        """
        The request's id; None if its queue was closed or reset before this was polled.
        """

    @property
    def ok(self) -> bool:
        """Whether it succeeded."""

    @property
    def status(self) -> anyverbs.Status:
        """How it ended."""

    @property
    def opcode(self) -> anyverbs.Opcode:
        """What it was."""

    @property
    def length(self) -> int:
        """The bytes received or read. On UD this counts the 40 of the header."""

    @property
    def immediate(self) -> int | None:
        """The 32 bits that the peer's work carried, if any."""

    @property
    def invalidated_key(self) -> int | None:
        """The key that the peer's send revoked, if any."""

    @property
    def queue_pair(self) -> int:
        """The number of the local queue pair."""

    @property
    def source(self) -> int:
        """The number of a datagram's sender."""

    @property
    def source_lid(self) -> int:
        """The LID of a datagram's sender; on EFA, its efa.handle_number()."""

    @property
    def vendor_error(self) -> int:
        """The device's own code for a failure."""

    def check(self) -> Self:
        """
        Returns itself, or raises WorkError, with the usual causes, if the work failed.
        """

    def __repr__(self) -> str: ...

class WorkQueueBase(Owner):
    def __init__(self, arg: Owner, /) -> None: ...

    def post(self, arg: Work | Receive | Iterable[Work] | Iterable[Receive], /) -> None:
        """
        Posts a request, or many with one doorbell. It never waits. All that they use stays alive until they are known to have ended. If the device refuses one, Error.posted says how many before it were accepted.
        """

class CompletionQueueBase(Owner):
    def __init__(self, arg: Owner, /) -> None: ...

    def poll(self, limit: int = 64) -> list[Completion]:
        """Takes the completions that are there, up to `limit`. It never waits."""

def reply_to(arg0: Owner, arg1: Completion, arg2: bytes, arg3: object, arg4: object, /) -> Owner: ...

def version() -> str: ...

def use_backend(arg: str, /) -> None: ...

def backend() -> str: ...

def join_fabric(arg: str, /) -> None: ...

def devices() -> Any: ...

def open_device(arg: str, /) -> Owner: ...

def device_info(arg: Owner, /) -> Any: ...

def device_attributes(arg: Owner, /) -> Any: ...

def port_attributes(arg0: Owner, arg1: object, /) -> Any: ...

def gids(arg0: Owner, arg1: object, /) -> Any: ...

def next_device_event(arg: Owner, /) -> Any: ...

def create_domain(arg: Owner, /) -> Owner: ...

def create_thread_domain(arg: Owner, /) -> Owner: ...

def create_parent_domain(arg0: Owner, arg1: Owner, /) -> Owner: ...

def create_xrc_domain(arg0: Owner, arg1: int, /) -> Owner: ...

def device_of(arg: Owner, /) -> Owner: ...

def is_mlx5(arg: Owner, /) -> bool: ...

def mlx5_capabilities(arg: Owner, /) -> Any: ...

def is_efa(arg: Owner, /) -> bool: ...

def efa_capabilities(arg: Owner, /) -> Any: ...

def efa_handle_number(arg: Owner, /) -> int: ...

def create_channel(arg: Owner, /) -> Owner: ...

def next_channel_event(arg: Owner, /) -> int: ...

def create_completion_queue(arg0: Owner, arg1: object, /) -> Owner: ...

def arm_completions(arg0: Owner, arg1: bool, /) -> None: ...

def depth(arg: Owner, /) -> int: ...

def resize(arg0: Owner, arg1: object, /) -> None: ...

def create_shared_queue(arg0: Owner, arg1: object, /) -> Owner: ...

def arm_shared_queue(arg0: Owner, arg1: object, /) -> None: ...

def shared_queue_attributes(arg: Owner, /) -> Any: ...

def number(arg: Owner, /) -> int: ...

def create_queue_pair(arg0: Owner, arg1: object, /) -> Owner: ...

def address(arg: Owner, /) -> Any: ...

def options(arg: Owner, /) -> Any: ...

def state(arg: Owner, /) -> int: ...

def attributes(arg: Owner, /) -> Any: ...

def connect(arg0: Owner, arg1: object, /) -> None: ...

def move_to(arg0: Owner, arg1: int, /) -> None: ...

def modify(arg0: Owner, arg1: object, arg2: int, /) -> None: ...

def set_membership(arg0: Owner, arg1: object, arg2: bool, /) -> None: ...

def serialize_address(arg: object, /) -> bytes: ...

def parse_address(arg: bytes, /) -> Any: ...

def create_address_handle(arg0: Owner, arg1: object, arg2: object, /) -> Owner: ...

def create_routed_handle(arg0: Owner, arg1: object, arg2: object, arg3: object, /) -> Owner: ...

def handle_key(arg: Owner, /) -> int: ...

def cm_devices() -> Any: ...

def open_event_channel() -> Owner: ...

def create_id(channel: object | None, space: int) -> Owner: ...

def port_space(arg: Owner, /) -> int: ...

def configure_id(arg0: Owner, arg1: object, /) -> None: ...

def bind(arg0: Owner, arg1: str, arg2: object, /) -> None: ...

def listen_on_id(arg0: Owner, arg1: object, /) -> None: ...

def next_request(arg: Owner, /) -> Any: ...

def accept_id(arg0: Owner, arg1: object, /) -> None: ...

def reject(arg0: Owner, arg1: object, /) -> None: ...

def resolve_address(arg0: Owner, arg1: str, arg2: object, /) -> None: ...

def resolve_route(arg: Owner, /) -> None: ...

def connect_id(arg0: Owner, arg1: object, /) -> None: ...

def join_multicast(arg0: Owner, arg1: str, arg2: bool, /) -> None: ...

def leave_multicast(arg0: Owner, arg1: str, /) -> None: ...

def try_finish(arg: Owner, /) -> bool: ...

def last_event(arg: Owner, /) -> Any: ...

def next_event(arg: Owner, /) -> Any: ...

def create_own_queue_pair(arg0: Owner, arg1: object, /) -> Any: ...

def move_external(arg0: Owner, arg1: Owner, arg2: int, /) -> None: ...

def attributes_for(arg0: Owner, arg1: int, /) -> Any: ...

def establish(arg: Owner, /) -> None: ...

def listen(arg0: str, arg1: object, arg2: object, arg3: object, /) -> Owner: ...

def try_accept(arg: Owner, /) -> Any: ...

def start_connect(arg0: str, arg1: object, arg2: object, arg3: object, /) -> Owner: ...

def try_establish(arg: Owner, /) -> bool: ...

def try_send(connection: Owner, message: object | None) -> bool: ...

def try_peek(arg: Owner, /) -> Any: ...

def try_receive(arg: Owner, /) -> Any: ...

def try_receive_into(arg0: Owner, arg1: object, /) -> Any: ...

def try_receive_remote(arg: Owner, /) -> Any: ...

def start(arg0: Owner, arg1: Work, /) -> int: ...

def try_wait(arg0: Owner, arg1: object, /) -> bool: ...

def try_flush(arg: Owner, /) -> bool: ...

def arm_connection(arg: Owner, /) -> bool: ...

def is_connected(arg: Owner, /) -> bool: ...

def descriptor(arg: Owner, /) -> int: ...

def domain_of(arg: Owner, /) -> Owner: ...

def disconnect(arg: Owner, /) -> None: ...

def local_address(arg: Owner, /) -> Any: ...

def peer_address(arg: Owner, /) -> Any: ...

def serialize_endpoint_address(arg: object, /) -> bytes: ...

def print_endpoint_address(arg: object, /) -> str: ...

def parse_endpoint_address(arg: bytes, /) -> Any: ...

def create_address_table(arg0: Owner, arg1: int, arg2: object, /) -> Owner: ...

def insert_peer(arg0: Owner, arg1: object, /) -> int: ...

def remove_peer(arg0: Owner, arg1: object, /) -> None: ...

def address_of_peer(arg0: Owner, arg1: object, /) -> Any: ...

def count_peers(arg: Owner, /) -> int: ...

def create_endpoint(arg0: Owner, arg1: object, /) -> Owner: ...

def endpoint_address(arg: Owner, /) -> Any: ...

def endpoint_limits(arg: Owner, /) -> Any: ...

def post_operation(endpoint: Owner, kind: int, peer: object | None, local: object | None, remote: RemoteBuffer | None, id: object | None, immediate: object | None, silent: bool, more: bool) -> bool: ...

def inject(endpoint: Owner, peer: object | None, message: object | None, immediate: object | None) -> bool: ...

def flush_endpoint(arg: Owner, /) -> None: ...

def poll_endpoint(arg0: Owner, arg1: object, /) -> Any: ...

def arm_endpoint(arg: Owner, /) -> None: ...

def endpoint_descriptor(arg: Owner, /) -> int: ...

def count_operations(arg0: Owner, arg1: int, /) -> Any: ...
