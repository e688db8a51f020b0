import asyncio

import pytest
from harness import PATIENCE

import anyverbs as av
from anyverbs import Receive, State, Work, cm
from anyverbs.cm import EventType


def listening(channel=None, **options):
    listener = cm.Id(channel, **options)
    listener.bind("127.0.0.1")
    listener.listen()
    return listener


def expect(channel, kind):
    event = channel.next_event(PATIENCE).check()
    assert event.type is kind
    return event


def resolved(listener, channel=None, **options):
    caller = cm.Id(channel, **options)
    caller.resolve_address(*listener.local_address)
    assert channel is None or expect(channel, EventType.ADDRESS_RESOLVED).id is caller
    caller.resolve_route()
    assert channel is None or expect(channel, EventType.ROUTE_RESOLVED).id is caller
    return caller


def synchronous_pair(**options):
    async def call(caller):
        await caller.resolve_address_async(*listener.local_address)
        await caller.resolve_route_async()
        caller.create_queue_pair()
        await caller.connect_async(private_data=b"hello", timeout=PATIENCE)
        return caller

    async def answer():
        callee = await listener.next_request_async(PATIENCE)
        assert callee.last_event.private_data.rstrip(b"\0") == b"hello"
        callee.create_queue_pair()
        await callee.accept_async(private_data=b"welcome", timeout=PATIENCE)
        return callee

    async def both():
        return await asyncio.gather(call(cm.Id(**options)), answer())

    with listening(**options) as listener:
        return asyncio.run(both())


def test_the_devices_are_those_of_the_verbs():
    assert [device.info for device in cm.devices()] == av.devices()


def test_synchronous_ids_exchange_messages_and_part():
    caller, callee = synchronous_pair(type_of_service=8, ack_timeout=15)
    assert caller.last_event.private_data.rstrip(b"\0") == b"welcome"
    assert repr(caller) == f"<Id TCP {callee.peer_address} to {callee.local_address}>"
    room = callee.register_for_messages(bytearray(4))
    callee.post(Receive(room))
    caller.post(Work.send(caller.register_for_messages(b"ping")))
    assert (callee.receive_completions.next(PATIENCE).check().length, room.memory) == (4, b"ping")
    queue_pair = caller.queue_pair
    caller.close()
    assert queue_pair.closed
    expect(callee, EventType.DISCONNECTED)


@pytest.mark.parametrize("purpose", ["messages", "read", "write"])
@pytest.mark.parametrize("operation", ["read", "write"])
def test_a_region_allows_only_what_it_is_named_for(purpose, operation):
    caller, callee = synchronous_pair()
    ours = caller.register_for_messages(bytearray(b"ours"))
    theirs = getattr(callee, f"register_for_{purpose}")(bytearray(b"them"))
    caller.post(getattr(Work, operation)(ours, theirs.remote()))
    allowed = purpose == operation
    assert caller.send_completions.next(PATIENCE).ok == allowed
    assert (ours.memory == theirs.memory) == allowed


def test_event_driven_ids_with_shared_queues():
    near, far = cm.EventChannel(), cm.EventChannel()
    listener = listening(far)
    caller = resolved(listener, near)
    caller.create_queue_pair()
    caller.connect(initiator_depth=2)
    request = expect(far, EventType.CONNECT_REQUEST)
    assert (request.id, request.responder_resources) == (listener, 2)
    callee, domain = request.request, av.ProtectionDomain(request.request.device)
    completions, shared = av.CompletionQueue(callee.device), av.SharedReceiveQueue(domain)
    callee.create_queue_pair(domain, completions, completions, shared_receives=shared)
    callee.post(Receive(id="shared"))
    callee.accept()
    assert (expect(near, EventType.ESTABLISHED).id, expect(far, EventType.ESTABLISHED).id) == (caller, callee)
    caller.post(Work.send())
    assert callee.receive_completions.next(PATIENCE).check().id == "shared"
    callee.close()
    assert completions.poll() == []


def test_external_queue_pairs():
    near, far = cm.EventChannel(), cm.EventChannel()
    listener = listening(far)
    caller = resolved(listener, near)
    completions = av.CompletionQueue(caller.device)
    ours, theirs = av.QueuePair(caller.domain, completions), av.QueuePair(caller.domain, completions)
    caller.connect(queue_pair=ours.number)
    callee = expect(far, EventType.CONNECT_REQUEST).request
    callee.move_to(theirs, State.READY_TO_SEND)
    callee.accept(queue_pair=theirs.number)
    expect(near, EventType.CONNECT_RESPONSE)
    for state in (State.INIT, State.READY_TO_RECEIVE, State.READY_TO_SEND):
        ours.modify(**caller.attributes_for(state))
    with pytest.raises(av.TimedOutError):
        far.next_event(0)
    caller.establish()
    expect(far, EventType.ESTABLISHED)
    theirs.post(Receive(id="there"))
    ours.post(Work.send(signaled=False))
    assert completions.next(PATIENCE).check().id == "there"


def test_a_rejection_carries_its_reason():
    listener = listening()
    caller = resolved(listener)
    caller.create_queue_pair()
    with pytest.raises(TypeError, match="no parameter data"):
        caller.connect(data=b"")
    with pytest.raises(av.InvalidArgumentError, match="56"):
        caller.connect(private_data=bytes(57))
    with pytest.raises(av.TimedOutError):
        caller.connect(timeout=0)
    listener.next_request(PATIENCE).reject(b"full")
    with pytest.raises(av.RefusedError):
        caller.finish(PATIENCE)
    assert (caller.last_event.type, caller.last_event.private_data[:4]) == (EventType.REJECTED, b"full")


def test_datagram_ids_find_each_other():
    caller, callee = synchronous_pair(port_space="udp")
    room = callee.register_for_messages(bytearray(44))
    callee.post(Receive(room))
    caller.post(Work.send(caller.register_for_messages(b"gram"), to=caller.last_event.destination(caller.domain)))
    assert (callee.receive_completions.next(PATIENCE).check().length, room.memory[40:]) == (44, b"gram")


def test_multicast():
    members = [cm.Id(port_space=cm.PortSpace.UDP) for _ in range(3)]
    for member in members:
        member.bind("127.0.0.1")
        member.create_queue_pair().post(Receive(member.register_for_messages(bytearray(40))))
    sender, stays, leaves = members
    sender.join_multicast("239.1.2.3", send_only=True)
    asyncio.run(stays.join_multicast_async("239.1.2.3"))
    leaves.join_multicast("239.1.2.3")
    leaves.leave_multicast("239.1.2.3")
    sender.post(Work.send(to=sender.last_event.destination(sender.domain), immediate=5))
    assert stays.receive_completions.next(PATIENCE).check().immediate == 5
    assert sender.receive_completions.poll() == leaves.receive_completions.poll() == []


def test_an_id_can_replace_its_queue_pair():
    endpoint = av.cm.Id(port_space="udp")
    endpoint.bind("127.0.0.1")
    endpoint.create_queue_pair().close()
    pair = endpoint.create_queue_pair()
    pair.post(av.Work.send(to=av.AddressHandle(endpoint.domain, pair.address)))
    assert endpoint.send_completions.next(PATIENCE).ok
