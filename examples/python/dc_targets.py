"""One mlx5 DC initiator writes to several target processes, with no connection to any of them."""

import multiprocessing
from multiprocessing.connection import Connection

import anyverbs
from anyverbs import Access, AddressHandle, CompletionQueue, MemoryRegion, QueuePair, Transport, Work

TARGETS = 3


def open_mlx5() -> anyverbs.ProtectionDomain:
    if not anyverbs.mlx5.is_supported(anyverbs.Device()):
        anyverbs.use("mlx5")  # The software NIC, acting as a ConnectX.
    return anyverbs.ProtectionDomain(anyverbs.Device())


def target(pipe: Connection) -> None:
    domain = open_mlx5()
    receives = anyverbs.SharedReceiveQueue(domain)
    queue_pair = QueuePair(
        domain, CompletionQueue(domain.device), transport=Transport.DC_TARGET, shared_receives=receives, key=0xC0FFEE
    )
    region = MemoryRegion.allocate(domain, 64, Access.REMOTE_WRITE)
    pipe.send((queue_pair.address, region.remote()))
    pipe.recv()
    pipe.send(bytes(region.memory).rstrip(b"\0").decode())


def initiator(pipes: list[Connection]) -> None:
    domain = open_mlx5()
    completions = CompletionQueue(domain.device)
    queue_pair = QueuePair(domain, completions, transport=Transport.DC_INITIATOR)
    for number, pipe in enumerate(pipes):
        address, remote = pipe.recv()
        greeting = MemoryRegion(domain, f"hello, target {number}".encode())
        queue_pair.post(Work.write(greeting, remote, to=AddressHandle(domain, address)))
    for _ in pipes:
        completions.next().check()
    for number, pipe in enumerate(pipes):
        pipe.send("written")
        print(f"target {number} holds: {pipe.recv()}")


if __name__ == "__main__":
    ends = [multiprocessing.Pipe() for _ in range(TARGETS)]
    for _, far in ends:
        multiprocessing.get_context("spawn").Process(target=target, args=(far,), daemon=True).start()
        far.close()
    initiator([near for near, _ in ends])
