import errno
import ipaddress
import pickle
import struct

import pytest
from harness import EVERYTHING, PATIENCE, Link, finish, start

import anyverbs as av
from anyverbs import Access, Opcode, Receive, State, Status, Work


def test_the_backend_and_its_devices_are_visible():
    device = av.Device()
    assert av.backend() is av.Backend.SOFTWARE
    assert device.info in av.devices()
    assert repr(device) == "<Device any_0 (software NIC)>"
    assert device.attributes.max_qp > 0
    assert "device_cap_flags=DeviceFlags." in repr(device.attributes)
    assert "state=PortState.ACTIVE, link_layer=LinkLayer.INFINIBAND, active_mtu=4096" in repr(device.port())
    assert device.gids()[0].gid.is_link_local


def test_a_profile_can_be_demanded_in_any_letter_case():
    av.use("MLX5")
    assert (av.backend(), av.Device().info.name) == (av.Backend.MLX5, "mlx5_0")


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda _: av.use("mlx"), av.InvalidArgumentError, "'mlx' is not a backend"),
        (lambda _: av.Device("none_0"), av.UnsupportedError, "no device 'none_0'.*any_0"),
        (lambda _: av.join_fabric("other"), av.Error, "EBUSY"),
        (lambda x: av.CompletionQueue(x.device, 1 << 30), av.InvalidArgumentError, "1073741824.*at most"),
        (lambda x: av.CompletionQueue(x.device, -1), av.InvalidArgumentError, "depth.*-1 is not from 0"),
        (lambda x: av.CompletionQueue(x.device, 1.5), TypeError, "depth must be an integer"),
        (lambda x: av.CompletionQueue(x.domain), TypeError, "expected Device, not ProtectionDomain"),
        (lambda x: av.QueuePair(x.domain), TypeError, "completions must be"),
        (lambda x: av.QueuePair(x.domain, x.sent, transport="tcp"), ValueError, "'tcp' is not one of rc, uc"),
        (lambda x: av.QueuePair(x.domain, x.sent, retries=256), ValueError, "retries.*256"),
        (lambda x: av.QueuePair(x.domain, x.sent, transport="srd"), av.UnsupportedError, "EFA"),
        (lambda x: av.QueuePair(x.domain, x.sent, transport="dc-initiator"), av.UnsupportedError, "mlx5"),
        (lambda x: x.near.connect("peer"), TypeError, "peer must be of the type Address"),
        (lambda x: x.near.modify(colour=1), TypeError, "no attribute colour"),
        (lambda x: x.near.modify(path_mtu=1500), ValueError, "1500 is not one of 256"),
        (lambda x: x.near.post(7), TypeError, "requests must be a Work"),
        (lambda x: x.near.post([Work.send(), Receive()]), TypeError, "each request"),
        (lambda x: x.sent.poll(0), ValueError, "at least 1"),
        (lambda x: x.sent.next(-1), ValueError, "seconds"),
        (lambda x: x.sent.next(float("nan")), ValueError, "seconds"),
        (lambda x: x.register(b"1234").slice(2, 3), ValueError, "3 bytes at offset 2"),
        (lambda _: Work.send(b"1234"), TypeError, "registered memory.*inline=True"),
        (lambda _: Work.send(immediate=1 << 32), ValueError, "immediate"),
        (lambda _: av.Address.from_bytes(bytes(40)), ValueError, "EBADMSG"),
        (lambda _: av.RemoteBuffer.from_bytes(b"short"), ValueError, "EBADMSG"),
    ],
)
def test_a_mistake_is_named_and_harms_nothing(link, mistake, kind, words):
    with pytest.raises(kind, match=words):
        mistake(link)
    link.deliver("after")
    assert [done.id for done in link.received.wait(timeout=PATIENCE)] == ["after"]


def test_values_cross_as_bytes_and_by_pickle(link):
    remote = link.register(bytearray(64), EVERYTHING).remote(8, 16)
    for value in (remote, link.near.address):
        assert type(value).from_bytes(bytes(value)) == value
        assert {pickle.loads(pickle.dumps(value))} == {value}
    assert remote.slice(4) == av.RemoteBuffer(remote.address + 4, 12, remote.key)


def test_every_operation_works_between_processes(link):
    queue_pair = av.QueuePair(link.domain, link.sent)
    peer = start(
        """
        link = Link()
        queue_pair, memory = av.QueuePair(link.domain, link.received), bytearray(b"\\0" * 8 + b"readable" + b"." * 16)
        region = link.register(memory, EVERYTHING)
        queue_pair.connect(av.Address.from_bytes(bytes.fromhex(sys.argv[1])))
        queue_pair.post([av.Receive(id="write"), av.Receive(region.slice(24), id="send")])
        print(bytes(queue_pair.address).hex(), bytes(region.remote()).hex(), flush=True)
        print(link.received.next(PATIENCE), link.received.next(PATIENCE), bytes(memory[16:]), sep="\\n")
        """,
        bytes(queue_pair.address).hex(),
    )
    address, remote = map(bytes.fromhex, peer.stdout.readline().split())
    remote, local = av.RemoteBuffer.from_bytes(remote), av.MemoryRegion.allocate(link.domain, 24)
    queue_pair.connect(av.Address.from_bytes(address))
    queue_pair.post(
        [
            Work.compare_swap(local.slice(0, 8), remote, 0, 50),
            Work.fetch_add(local.slice(0, 8), remote, -8),
            Work.read(local.slice(8), remote),
            Work.write(link.register(b"written!"), remote.slice(16), immediate=7),
            Work.send(link.register(b"sent")),
        ]
    )
    opcodes = [link.sent.next(PATIENCE).check().opcode for _ in range(5)]
    assert opcodes == [Opcode.COMPARE_SWAP, Opcode.FETCH_ADD, Opcode.READ, Opcode.WRITE, Opcode.SEND]
    assert struct.unpack("QQ8s", local.memory) == (50, 42, b"readable")
    assert finish(peer).splitlines() == [
        "<Completion RECEIVE_WRITE id='write' length=8 immediate=7>",
        "<Completion RECEIVE id='send' length=4>",
        "b'written!sent....'",
    ]


def test_lists_of_pieces_and_inlined_bytes():
    link = Link(send_pieces=3, receive_pieces=2, inline_size=16)
    source, target = link.register(b"abcdef"), link.register(bytearray(12))
    link.far.post([Receive([target.slice(4, 2), target.slice(0, 4)]), Receive(target.slice(6))])
    link.run(Work.send([source.slice(4), source.slice(0, 0), source.slice(0, 4)]))
    link.run(Work.send([b"in", b"line"], inline=True))
    assert [link.received.next(PATIENCE).length for _ in range(2)] == [6, 6]
    assert target.memory == b"abcdefinline"


def test_one_request_can_be_posted_many_times_and_polled_in_parts(link):
    identity = object()
    link.near.post([Work.write(None, link.register(bytearray(1)).remote(), id=identity)] * 100)
    found = link.sent.wait(3, PATIENCE)
    assert 1 <= len(found) <= 3
    while len(found) < 100:
        found += link.sent.wait(1000, PATIENCE)
    assert [done.id for done in found] == [identity] * 100
    assert link.sent.poll() == []


def test_a_refused_batch_says_how_much_was_accepted(link):
    depth = link.far.options.receive_depth
    with pytest.raises(av.ResourceError) as refusal:
        link.far.post(Receive(id=number) for number in range(depth + 5))
    assert (refusal.value.errno, refusal.value.posted) == (errno.ENOMEM, depth)
    link.far.move_to("error")
    flushed = [link.received.next(PATIENCE) for _ in range(depth)]
    assert [(done.id, done.status) for done in flushed] == [(number, Status.FLUSHED) for number in range(depth)]


def test_failed_work_raises_only_when_checked(link):
    target = link.register(bytearray(4), Access.REMOTE_READ)
    link.near.post(Work.write(link.register(b"nope"), target.remote(), id="mine", signaled=False))
    done = link.sent.next(PATIENCE)
    assert repr(done) == "<Completion REMOTE_ACCESS_ERROR id='mine'>"
    with pytest.raises(
        av.WorkError, match=r"REMOTE_ACCESS_ERROR for id 'mine'.*lacks IBV_ACCESS_REMOTE_WRITE"
    ) as failure:
        done.check()
    copy = pickle.loads(pickle.dumps(failure.value))
    assert (copy.id, copy.status, str(copy)) == ("mine", Status.REMOTE_ACCESS_ERROR, str(failure.value))
    assert (link.near.state, target.memory) == (State.ERROR, bytes(4))


def test_attributes_can_be_read_and_set_by_name(link):
    attributes = link.near.attributes
    assert (attributes.dest_qp_num, attributes.path_mtu) == (link.far.number, 4096)
    link.near.modify(qp_state="reset")
    steps = {
        State.INIT: "pkey_index port_num qp_access_flags",
        State.READY_TO_RECEIVE: "ah_attr path_mtu dest_qp_num rq_psn max_dest_rd_atomic min_rnr_timer",
        State.READY_TO_SEND: "sq_psn timeout retry_cnt rnr_retry max_rd_atomic",
    }
    for state, names in steps.items():
        link.near.modify(qp_state=state, **{name: getattr(attributes, name) for name in names.split()})
    assert link.near.attributes == attributes
    link.deliver()


def test_datagrams_can_be_answered_and_multicast(link):
    one, other = (av.QueuePair(link.domain, link.sent, link.received, transport="UD") for _ in range(2))
    room, text = link.register(bytearray(44)), link.register(b"ping")
    one.post(Receive(room))
    other.post([Receive(room)] * 2)
    one.post(Work.send(text, to=av.AddressHandle(link.domain, other.address)))
    arrival = link.received.next(PATIENCE).check()
    assert (arrival.source, arrival.length, room.memory[40:]) == (one.number, 44, b"ping")
    other.post(Work.send(text, to=av.AddressHandle.reply_to(link.domain, arrival, room.memory)))
    assert link.received.next(PATIENCE).check().queue_pair == one.number

    route = av.Route(dlid=0xC001, is_global=True, dgid=ipaddress.IPv6Address("ff0e::1"))
    other.attach("ff0e::1", route.dlid)
    one.post(Work.send(text, to=av.AddressHandle.from_route(link.domain, route, 0xFFFFFF, other.address.key)))
    assert link.received.next(PATIENCE).check().queue_pair == other.number
    other.detach(route.dgid, route.dlid)


def test_a_shared_receive_queue_announces_its_limit(link):
    shared = av.SharedReceiveQueue(link.domain, 4)
    near, far = av.QueuePair(link.domain, link.sent), av.QueuePair(link.domain, link.received, shared_receives=shared)
    near.connect(far.address)
    far.connect(near.address)
    shared.post(Receive(id=name) for name in "ab")
    shared.arm(2)
    assert shared.attributes.limit == 2
    near.post(Work.send())
    assert link.received.next(PATIENCE).id == "a"
    assert link.device.next_event(PATIENCE) == av.DeviceEvent(av.DeviceEventType.SRQ_LIMIT_REACHED, shared, 0)
    shared.close()
    near.post(Work.send())
    assert link.received.next(PATIENCE).id == "b"


def test_xrc(link):
    domain = av.XrcDomain(link.device)
    shared = av.SharedReceiveQueue(link.domain, xrc_domain=domain, completions=link.received)
    initiator, target = av.QueuePair(link.domain, link.sent, transport="xrc_initiator"), av.QueuePair(domain)
    initiator.connect(target.address)
    target.connect(initiator.address)
    shared.post(Receive(id="xrc"))
    initiator.post(Work.send(to=shared.number))
    assert link.received.next(PATIENCE).check().id == "xrc"


def test_a_window_grants_a_part_until_it_is_revoked(link):
    region, window = link.register(bytearray(8), Access.LOCAL_WRITE | Access.BIND_WINDOWS), av.MemoryWindow(link.domain)
    link.far.post(window.bind(region.slice(2, 4), Access.REMOTE_WRITE))
    assert link.received.next(PATIENCE).check().opcode is Opcode.BIND
    link.run(Work.write(link.register(b"open"), window.remote()))
    link.far.post(Receive())
    link.run(Work.send(invalidate=window.remote().key))
    assert link.received.next(PATIENCE).invalidated_key == window.remote().key
    with pytest.raises(av.WorkError):
        link.run(Work.write(link.register(b"shut"), window.remote()))
    assert region.memory == b"\0\0open\0\0"


def test_device_memory_and_pools(link):
    memory, pool = av.DeviceMemory(link.device, 64), av.MemoryPool(link.domain, Access.REMOTE_WRITE)
    memory.write(8, b"on board")
    block, back = pool.allocate(8), bytearray(memory.size)
    link.run(Work.write(av.MemoryRegion.on_device(link.domain, memory).slice(8, 8), block.remote()))
    memory.read_into(0, back)
    assert block.memory == back[8:16] == b"on board"


def test_a_shared_channel_names_the_queue(link):
    channel = av.CompletionChannel(link.device)
    parent = av.ProtectionDomain.parent(link.domain, av.ThreadDomain(link.device))
    queue = av.CompletionQueue(link.device, 4, channel=channel, parent_domain=parent)
    queue.resize(100)
    assert queue.depth >= 100
    queue_pair = av.QueuePair(parent, queue)
    queue.arm()
    queue_pair.post(Receive(id=1))
    queue_pair.move_to(State.ERROR)
    assert channel.next_event(PATIENCE) is queue
    assert [done.id for done in queue.poll()] == [1]
    with pytest.raises(av.InvalidArgumentError, match="shares a channel"):
        queue.wait()
