"""EFA's SRD is reliable but unordered, so each message carries its place as an immediate."""

import multiprocessing

import anyverbs
from anyverbs import AddressHandle, CompletionQueue, MemoryRegion, QueuePair, Receive, Transport, Work

WORDS = ["reliable", "datagrams", "may", "arrive", "in", "any", "order"]


def open_srd() -> tuple[anyverbs.ProtectionDomain, CompletionQueue, QueuePair]:
    if not anyverbs.efa.is_supported(anyverbs.Device()):
        anyverbs.use("efa")  # The software NIC, acting as an Elastic Fabric Adapter.
    device = anyverbs.Device()
    domain, completions = anyverbs.ProtectionDomain(device), CompletionQueue(device)
    return domain, completions, QueuePair(domain, completions, transport=Transport.SRD)


def sender(address: anyverbs.Address) -> None:
    domain, completions, queue_pair = open_srd()
    peer = AddressHandle(domain, address)
    queue_pair.post(
        Work.send(MemoryRegion(domain, word.encode()), immediate=place, to=peer) for place, word in enumerate(WORDS)
    )
    for _ in WORDS:
        completions.next().check()


def receiver() -> None:
    domain, completions, queue_pair = open_srd()
    pool = anyverbs.MemoryPool(domain)
    slots = [pool.allocate(64) for _ in WORDS]
    queue_pair.post(Receive(slot, id=slot) for slot in slots)
    process = multiprocessing.get_context("spawn").Process(target=sender, args=(queue_pair.address,))
    process.start()

    arrivals = [completions.next().check() for _ in WORDS]
    arrivals.sort(key=lambda arrival: arrival.immediate or 0)
    print(*(bytes(arrival.id.memory[: arrival.length]).decode() for arrival in arrivals))
    process.join()


if __name__ == "__main__":
    receiver()
