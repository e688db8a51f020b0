"""Completion queues, and the ways to wait for them."""

import errno

from anyverbs import _native
from anyverbs._devices import Device, ProtectionDomain
from anyverbs._errors import InvalidArgumentError
from anyverbs._native import Completion, Owner
from anyverbs._owners import find, remember
from anyverbs._waiting import Arm, wait, wait_async


class CompletionChannel(Owner):
    """One descriptor for many completion queues."""

    def __init__(self, device: Device) -> None:
        super().__init__(_native.create_channel(device))

    def next_event(self, timeout: float | None = None) -> "CompletionQueue":
        """Waits until an armed queue has had a completion, and returns it. Arm it again, and then poll it."""
        return wait("CompletionChannel.next_event", self, self._try_next_event, timeout)

    async def next_event_async(self, timeout: float | None = None) -> "CompletionQueue":
        """next_event(), for asyncio."""
        return await wait_async("CompletionChannel.next_event", self, self._try_next_event, timeout)

    def fileno(self) -> int:
        """A descriptor that is readable while an event waits."""
        return _native.descriptor(self)

    def _try_next_event(self) -> "CompletionQueue | None":
        while handle := _native.next_channel_event(self):
            if isinstance(queue := find(handle), CompletionQueue):
                return queue
        return None


class CompletionQueue(_native.CompletionQueueBase):
    """Where requests end. A failed completion is returned like any other: call its check().

    By default it has a channel of its own. With a shared `channel`, wait on that, and poll here.
    With `frames` it is only for raw packets, and its completions have their `tag`, `vlan` and `offset`.
    """

    _shares_channel = False

    def __init__(
        self,
        device: Device,
        depth: int = 256,
        *,
        channel: CompletionChannel | None = None,
        vector: int = 0,
        parent_domain: ProtectionDomain | None = None,
        frames: bool = False,
    ) -> None:
        super().__init__(_native.create_completion_queue(device, locals()))
        self._shares_channel = channel is not None
        remember(self)

    def next(self, timeout: float | None = None) -> Completion:
        """Waits for one completion."""
        if timeout is None and (ready := self.poll(1)):
            return ready[0]
        return self._wait("CompletionQueue.next", 1, timeout)[0]

    async def next_async(self, timeout: float | None = None) -> Completion:
        """next(), for asyncio."""
        return (await self._wait_async("CompletionQueue.next", 1, timeout))[0]

    def wait(self, limit: int = 64, timeout: float | None = None) -> list[Completion]:
        """Waits for the first completion, and takes up to `limit`."""
        return self._wait("CompletionQueue.wait", limit, timeout)

    async def wait_async(self, limit: int = 64, timeout: float | None = None) -> list[Completion]:
        """wait(), for asyncio."""
        return await self._wait_async("CompletionQueue.wait", limit, timeout)

    def arm(self, *, solicited_only: bool = False) -> None:
        """Asks for an event at the next completion. In your own event loop: arm, poll, and only then sleep."""
        _native.arm_completions(self, solicited_only)

    def fileno(self) -> int:
        """The descriptor of its channel. If that is its own, arm() clears it."""
        return _native.descriptor(self)

    @property
    def depth(self) -> int:
        """How many completions it holds: at least what was asked for."""
        return _native.depth(self)

    def resize(self, depth: int) -> None:
        """Changes its depth, and keeps what it holds."""
        _native.resize(self, depth)

    def _wait(self, call: str, limit: int, timeout: float | None) -> list[Completion]:
        return wait(call, self, lambda: self.poll(limit) or None, timeout, self._own_arm(call))

    async def _wait_async(self, call: str, limit: int, timeout: float | None) -> list[Completion]:
        return await wait_async(call, self, lambda: self.poll(limit) or None, timeout, self._own_arm(call))

    def _own_arm(self, call: str) -> Arm:
        if self._shares_channel:
            cause = "this queue shares a channel. Call arm() and poll() here, and wait with the channel's next_event()"
            raise InvalidArgumentError(errno.EINVAL, call, cause)
        return self.arm

    def _details(self) -> str:
        return f"depth={self.depth}"
