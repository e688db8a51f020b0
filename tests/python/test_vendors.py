import pytest
from harness import EVERYTHING, PATIENCE, Link

import anyverbs as av
from anyverbs import Access, Receive, Work, efa, mlx5


def test_other_devices_say_what_they_lack(link):
    assert (mlx5.is_supported(link.device), efa.is_supported(link.device)) == (False, False)
    for ask in (mlx5.capabilities, efa.capabilities, lambda _: mlx5.IndirectKey(link.domain, 2)):
        with pytest.raises(av.UnsupportedError, match="any_0"):
            ask(link.device)


def test_a_dc_target_wants_its_key():
    link = Link("mlx5_0")
    assert mlx5.ContextFlags.CQE_V1 in mlx5.capabilities(link.device).flags
    shared, region = av.SharedReceiveQueue(link.domain), link.register(bytearray(b"over DC."), EVERYTHING)
    target = av.QueuePair(link.domain, link.received, transport="dc_target", shared_receives=shared, key=1 << 40)
    link.near = av.QueuePair(
        link.domain, link.sent, transport="dc_initiator", mlx5_flags=mlx5.CreateFlags.DISABLE_SCATTER_TO_CQE
    )
    peer, copy = av.AddressHandle(link.domain, target.address), link.register(bytearray(8))
    link.run(Work.read(copy, region.remote(), to=peer))
    shared.post(Receive(id="dc"))
    link.run(Work.send(to=peer))
    assert (copy.memory, link.received.next(PATIENCE).check().id) == (b"over DC.", "dc")
    stranger = av.AddressHandle(link.domain, av.Address(**vars(target.address) | {"key": 1}))
    with pytest.raises(av.WorkError):
        link.run(Work.read(copy, region.remote(), to=stranger))


def test_indirect_keys_gather_and_keep_their_regions():
    link = Link("mlx5_0", inline_size=128, mlx5_send_ops=mlx5.SendOps.LIST_LAYOUT | mlx5.SendOps.INTERLEAVED_LAYOUT)
    key, copy = mlx5.IndirectKey(link.domain, 4), link.register(bytearray(6), EVERYTHING)
    layout = key.list([link.register(b"one", Access.REMOTE_READ), link.register(b"..two").slice(2)], Access.REMOTE_READ)
    assert link.run(layout).opcode is av.Opcode.LAYOUT
    del layout
    link.run(Work.read(copy, key.remote()))
    assert copy.memory == b"onetwo"
    link.run(Work.invalidate(key.remote().key))
    strides = [(link.register(b"a-b-c-").slice(0, 1), 1), (link.register(b"123").slice(0, 1), 0)]
    link.run(key.interleave(strides, 3, Access.NONE))
    link.run(Work.write(key.slice(), copy.remote()))
    assert (key.size, copy.memory) == (6, b"a1b2c3")


def test_srd_sends_reads_and_writes():
    device = av.Device("efa_0")
    domain, sent, received = av.ProtectionDomain(device), av.CompletionQueue(device), av.CompletionQueue(device)
    near, far = (av.QueuePair(domain, sent, received, transport="srd") for _ in range(2))
    peer, capabilities = av.AddressHandle(domain, far.address), efa.capabilities(device)
    assert (capabilities.read, capabilities.write) == (True, True)
    region = av.MemoryRegion(domain, bytearray(b"srd........."), Access.REMOTE_READ | Access.REMOTE_WRITE)
    far.post(Receive(region.slice(3, 3)))
    near.post(
        [
            Work.send(region.slice(0, 3), to=peer),
            Work.write(region.slice(0, 3), region.remote(6), to=peer),
            Work.read(region.slice(9), region.remote(), to=peer),
        ]
    )
    assert all(sent.next(PATIENCE).ok for _ in range(3))
    arrival = received.next(PATIENCE).check()
    assert (arrival.source, arrival.source_lid) == (near.number, efa.handle_number(peer))
    assert region.memory == b"srd" * 4
    with pytest.raises(av.UnsupportedError, match="no atomics"):
        near.post(Work.fetch_add(region, region.remote(), 1, to=peer))
