"""--pcap: what is recorded, and what becomes of the file."""

import fcntl
import functools
import itertools
import json
import resource
import shutil
import signal
import struct
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from pcap_reader import DC, RC, SRD, UC, UD, XRC, read_capture

FIRST_PSN = 0xFFFFF0
MTU = 4096
ACCEPTED = 0x1F
REQ, REJ, REP, RTU, DREQ, DREP, SIDR_REQ, SIDR_REP = 0x10, *range(0x12, 0x19)
WARNING = "--pcap records no more of this process"


@functools.cache
def pattern(seed, length):
    """What fill() of tests/support stores."""
    mixed = (((seed << 34) + place) * 0x9E3779B97F4A7C15 % 2**64 for place in range(1, length + 1))
    return bytes((bits ^ bits >> 29) * 0xBF58476D1CE4E5B9 % 2**64 >> 56 or 1 for bits in mixed)


@pytest.fixture
def capture(tmp_path):
    return tmp_path / "traffic.pcap"


@pytest.fixture
def record(anyverbs, program, capture):
    def run(tests, *options, suite=None):
        result = anyverbs("run", "--pcap", capture, *options, "--", *program(tests, suite))
        assert result.returncode == 0, result.stdout + result.stderr
        assert "--pcap" not in result.stderr
        return read_capture(capture)

    return run


def messages_in(packets):
    """Lists of packets, cut where an opcode says that a message ends."""
    messages = [[]]
    for packet in packets:
        begins = not packet.operation.rstrip("+-").endswith(("middle", "last"))
        assert begins == (not messages[-1])
        messages[-1].append(packet)
        if not packet.operation.endswith(("first", "middle")):
            messages.append([])
    assert messages.pop() == []
    return messages


def payload_of(message):
    assert {len(packet.payload) for packet in message[:-1]} <= {MTU}
    return b"".join(packet.payload for packet in message)


def psns_from(first, count):
    return [(first + step) % 2**24 for step in range(count)]


@pytest.mark.parametrize(
    ("scene", "options"),
    [
        ("EachRequest", ""),
        ("EachRequest", "--link ethernet --direct-copy off"),
        ("EachRequestOnSharedMemory", "--nic mlx5"),
    ],
)
def test_each_request_becomes_the_packets_of_a_wire(record, scene, options):
    started = time.time()
    packets = record(scene, *options.split())
    assert {packet.transport for packet in packets} == {RC}
    assert all(started - 1 < packet.time < time.time() + 1 for packet in packets)
    there = (packets[0].source, packets[0].to)
    assert there[0] != there[1]
    assert {(packet.is_answer, packet.source, packet.to) for packet in packets} == {
        (False, *there),
        (True, *reversed(there)),
    }

    requests = messages_in(packet for packet in packets if not packet.is_answer)
    _, [small], send, write, [read], [small_read], [add], [swap] = requests
    assert [message[0].operation for message in requests] == [
        *("send only", "send only+", "send first", "write first", "read", "read", "fetch add", "compare swap")
    ]
    assert [payload_of(message) for message in requests[:4]] == [b"", *(pattern(1, n) for n in (5, 100_002, 150_003))]
    assert (small.immediate, small.solicited, send[-1].solicited) == (0x01020304, 1, 0)
    assert (write[0].total, read.total, small_read.total) == (150_003, 120_001, 7)
    assert (read.address - write[0].address, read.key) == (1 << 19, write[0].key)
    assert (add.value, swap.compare, swap.value) == (2, 42, 7)

    responses = messages_in(packet for packet in packets if packet.operation.startswith("response"))
    assert [payload_of(message) for message in responses] == [pattern(2, 120_001), pattern(2, 7)]
    numbered = [*itertools.chain(*requests[:4], *responses), add, swap]
    assert [packet.psn for packet in numbered] == psns_from(FIRST_PSN, len(numbered))
    assert (read.psn, small_read.psn) == (responses[0][0].psn, responses[1][0].psn)

    acks = [packet for packet in packets if packet.operation == "ack"]
    assert {ack.syndrome for ack in acks} == {ACCEPTED}
    assert [ack.psn for ack in acks] == [packet.psn for packet in itertools.chain(*requests[:4]) if packet.wants_ack]
    completed = {ack.psn: ack.messages for ack in acks}
    assert [completed[message[-1].psn] for message in requests[:4]] == [1, 2, 3, 4]
    found = [(packet.psn, packet.value, packet.messages) for packet in packets if packet.operation == "atomic ack"]
    assert found == [(add.psn, 40, 7), (swap.psn, 42, 8)]


def test_receiver_that_is_not_ready_shows_each_try(record):
    packets = record("NotReady")
    assert [(packet.operation, packet.psn) for packet in packets] == [("send only", FIRST_PSN), ("ack", FIRST_PSN)] * 3
    assert {packet.syndrome for packet in packets[1::2]} == {0x20 | 12}


def test_wrong_key_is_answered_by_a_nak(record):
    write, nak = record("WrongKey")
    assert (write.address, write.key, nak.psn, nak.syndrome) == (0x1000, 0xBAD, write.psn, 0x62)


def test_unreliable_connection_is_not_answered(record):
    [message] = messages_in(record("UnreliableConnection"))
    assert {(packet.transport, packet.wants_ack) for packet in message} == {(UC, 0)}
    assert (payload_of(message), message[-1].immediate) == (pattern(1, 50_000), 9)
    assert [packet.psn for packet in message] == psns_from(FIRST_PSN, len(message))


@pytest.mark.parametrize("link", ["infiniband", "ethernet"])
def test_datagram_has_no_routing_header_in_its_payload(record, link):
    [packet] = record("Datagram", "--link", link)
    assert (packet.transport, packet.qkey, packet.immediate, packet.payload) == (UD, 0x11223344, 9, pattern(1, 4096))
    for address, qp in [(packet.source, packet.source_qp), (packet.to, packet.qp)]:
        assert str(address) == f"198.18.{qp >> 16 & 3}.{qp >> 8 & 255}"


@pytest.mark.parametrize("link", ["infiniband", "ethernet"])
def test_multicast_goes_to_its_group(record, link):
    packets = record("Multicast.GivesEach*", "--link", link, suite="cm")
    assert {(packet.transport, packet.qp, packet.to.is_multicast) for packet in packets} == {(UD, 0xFFFFFF, True)}


@pytest.mark.parametrize(
    ("suite", "nic", "tests", "transport", "verbs"),
    [
        ("verbs", "generic", "Xrc.OneConnection*", XRC, "send ack"),
        ("mlx5", "mlx5", "Dc.SendsArrive*:Dc.HasTheOneSided*", DC, "send write read response fetch atomic ack"),
        ("efa", "efa", "Srd.SendOfExactly*", SRD, "send ack"),
    ],
)
def test_other_transports_have_their_own_opcodes(record, suite, nic, tests, transport, verbs):
    packets = record(tests, "--nic", nic, suite=suite)
    assert {packet.transport for packet in packets} == {transport}
    assert {packet.operation.split()[0] for packet in packets} >= set(verbs.split())
    for message in messages_in(packet for packet in packets if not packet.is_answer):
        assert len(payload_of(message)) > (len(message) - 1) * MTU or len(message) == 1
        assert [packet.psn for packet in message] == psns_from(message[0].psn, len(message))
    asked = {(packet.to, packet.source, packet.psn) for packet in packets if not packet.is_answer}
    assert {(packet.source, packet.to, packet.psn) for packet in packets if packet.operation == "ack"} <= asked


def management(packets):
    """The kind, transaction and body of each message of the connection manager."""
    assert {(packet.qkey, packet.source_qp, len(packet.payload)) for packet in packets} == {(0x80010000, 1, 256)}
    return [(packet.payload[17], packet.payload[8:16], packet.payload[24:]) for packet in packets]


def test_connection_is_made_by_management_datagrams(record):
    packets = record("Connection.DisconnectingFlushes*", suite="cm")
    on_qp1 = [packet for packet in packets if packet.qp == 1]
    kinds, transactions, bodies = zip(*management(on_qp1), strict=True)
    assert kinds == (REQ, REP, RTU, DREQ, DREP)
    assert transactions[0] == transactions[1] == transactions[2] != transactions[3] == transactions[4]
    assert bodies[1][4:8] + bodies[1][:4] == bodies[2][:8] and bodies[0][:4] == bodies[2][:4]
    qps = {on_qp1[0].source: bodies[0][32:35], on_qp1[0].to: bodies[1][12:15]}
    assert len(qps) == 2
    assert bodies[3][8:11] == qps[on_qp1[3].to]
    assert [(packet.source, packet.to) for packet in on_qp1[1:3]] == list(itertools.permutations(qps))[::-1]


@pytest.mark.parametrize(
    ("tests", "kinds"), [("Connection.RejectionCarries*", [REQ, REJ]), ("Datagrams.Reach*", [SIDR_REQ, SIDR_REP])]
)
def test_answer_belongs_to_its_request(record, tests, kinds):
    request, answer = management([packet for packet in record(tests, suite="cm") if packet.qp == 1])[:2]
    assert ([request[0], answer[0]], request[1]) == (kinds, answer[1])


def test_runs_that_start_together_share_the_file(anyverbs, program, capture):
    def run(_):
        return anyverbs.output("run", "--pcap", capture, *program("PingPong"))

    with capture.open("w") as file, ThreadPoolExecutor(3) as pool:
        fcntl.flock(file, fcntl.LOCK_SH)  # As a run that is still going.
        list(pool.map(run, range(3)))
    assert Counter(packet.operation for packet in read_capture(capture)) == {"send only": 600, "ack": 600}


def test_later_run_replaces_the_capture(record):
    record("PingPong")
    assert len(record("WrongKey")) == 2


def test_killed_process_loses_nothing(anyverbs, program, capture):
    assert anyverbs("run", "--pcap", capture, *program("Killed")).returncode == -signal.SIGKILL
    assert [packet.operation for packet in read_capture(capture)] == ["write only", "ack"] * 10


def test_record_that_a_kill_has_torn_is_cut_off(record, capture):
    record("WrongKey")
    with capture.open("ab", buffering=0) as file:
        file.write(struct.pack("=IIII", 0, 0, 4154, 4154))
        file.truncate(4096)
        fcntl.flock(file, fcntl.LOCK_SH)
        assert [packet.operation for packet in record("WrongKey")] == ["write only", "ack"] * 2


def test_process_that_is_stopped_in_its_turn_blocks_nobody(record, capture):
    with capture.open("w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX, 1)
        assert len(record("PingPong")) == 400


def test_file_that_cannot_grow_gives_one_warning_and_stays_whole(anyverbs, program, capture):
    limit = 64 << 20  # The NIC's shared memory counts against it too.
    anyverbs.output("run", "--pcap", capture, *program("WrongKey"), env={"ANYVERBS_QUIET": "1"})
    with capture.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        file.truncate(limit - 10)
        lower = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (limit, limit))
        result = anyverbs("run", "--pcap", capture, *program("EachRequest"), preexec_fn=lower)
        assert (result.returncode, result.stderr.count(WARNING), capture.stat().st_size) == (0, 1, limit - 10)
        assert "ulimit -f" in result.stderr

        file.truncate((1 << 30) - 10)
        result = anyverbs("run", "--pcap", capture, *program("EachRequest"))
        assert (result.returncode, result.stderr.count(WARNING), capture.stat().st_size) == (0, 1, (1 << 30) - 10)
        assert "limit of 1 GiB" in result.stderr
        file.truncate(0)


def test_full_disk_gives_one_warning_and_whole_records(anyverbs, program, tmp_path):
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    mount = "mkdir -p small; mount -t tmpfs -o size=64k small small"
    if subprocess.run([*mounted, mount], cwd=tmp_path, capture_output=True, check=False).returncode != 0:
        pytest.skip("this system lets an ordinary user mount nothing")
    command = [anyverbs.path, "run", "--pcap", "small/capture", *program("EachRequest")]
    anyverbs.path = mounted[0]
    result = anyverbs(*mounted[1:], f'{mount}; "$@"; cp small/capture .', "sh", *command, cwd=tmp_path)
    assert (result.returncode, result.stderr.count(WARNING)) == (0, 1)
    assert "No space left on device" in result.stderr
    assert 0 < sum(len(packet.payload) for packet in read_capture(tmp_path / "capture")) < 65536


@pytest.mark.parametrize(("name", "cause"), [("/dev/null", "not a regular file"), ("notes", "other than our capture")])
def test_unusable_file_gives_each_process_one_warning(anyverbs, program, tmp_path, name, cause):
    notes = tmp_path / "notes"
    precious = struct.pack("<I", 0xA1B23C4D) + b"another program's capture"
    notes.write_bytes(precious)
    with notes.open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)  # The launcher then leaves it as it is.
        result = anyverbs("run", "--pcap", tmp_path / name, *program("PingPong"))
    assert (result.returncode, result.stderr.count(WARNING), result.stderr.count(cause)) == (0, 2, 2)
    assert notes.read_bytes() == precious


def test_file_that_cannot_be_opened_gives_one_warning(anyverbs, program, capture):
    result = anyverbs("run", "--pcap", capture, *program("FileBecomesAFolder"))
    assert (result.returncode, result.stderr.count(WARNING), result.stderr.count("Is a directory")) == (0, 1, 1)


@pytest.mark.parametrize(
    ("scene", "family"), [("EachRequest", "ipv4"), ("EachRequestRecordedByTheResponderAlone", "ipv6")]
)
def test_packets_between_hosts_are_recorded_once(between_hosts, program, capture, hosts, scene, family):
    counters = capture.with_name("counters")
    result = between_hosts("--pcap", capture, "--counters", counters, *program(scene), family=family)
    assert result.returncode == 0, result.stderr
    packets = read_capture(capture)
    assert {str(packet.source) for packet in packets} == {getattr(host, family) for host in hosts}
    wires = [json.loads(line)["wire"] for line in counters.read_text().splitlines()]
    counts = [sum(wire[name] for wire in wires) for name in ("received", "sent")]
    assert counts[0] <= len(packets) <= counts[1]
    written = {packet.psn: packet for packet in packets if packet.operation.startswith("write")}
    assert payload_of(list(written.values())) == pattern(1, 150_003)


@pytest.mark.skipif(shutil.which("tshark") is None, reason="tshark is not installed")
def test_tshark_agrees_and_finds_nothing_malformed(record, capture):
    with capture.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        for scene in ["EachRequest", "NotReady", "WrongKey", "UnreliableConnection", "Datagram"]:
            record(scene)
        tests = "Connection.DisconnectingFlushes*:Connection.Rejection*:Datagrams.Reach*:Multicast.GivesEach*"
        packets = record(tests, suite="cm")
    # It would take a short message for one of these protocols, whatever it holds, and find it too short.
    options = "-n -o ip.check_checksum:TRUE --disable-protocol rpcordma --disable-heuristic mellanox_eoib -T fields"
    fields = ["bth.opcode", "bth.destqp", "bth.psn", "mad.attributeid"]
    command = ["tshark", *options.split(), *(f"-einfiniband.{name}" for name in fields), "-r", capture]
    sound = "!_ws.malformed && !(_ws.expert.severity >= warning)"
    lines = subprocess.check_output([*command, "-Y", sound], text=True, timeout=120).splitlines()
    assert [[int(word, 0) for word in line.split()] for line in lines] == [
        [packet.opcode, packet.qp, packet.psn, *(packet.payload[17:18] if packet.qp == 1 else [])] for packet in packets
    ]


def test_reply_never_comes_before_its_request(record):
    sends = [packet for packet in record("PingPong") if not packet.is_answer]
    assert [int.from_bytes(packet.payload, sys.byteorder) for packet in sends] == list(range(200))


def test_entries_of_a_devx_ring_become_packets(record):
    write, _, atomic, answer = record("Devx", "--nic", "mlx5")
    assert (write.operation, write.payload) == ("write only", pattern(1, 100))
    assert (atomic.operation, atomic.total) == ("masked swap", 4)
    assert (atomic.value, atomic.compare, atomic.masks) == (1, 2, (4, 3))
    assert (answer.operation, answer.psn) == ("atomic ack", atomic.psn)
