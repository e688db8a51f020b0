"""Our traffic as others see it: tshark's decoding, and the invariant CRC computed from the captured headers."""

import struct
import zlib

import pytest
from cluster import ROCE_PORT, slow

from bench.hosts import INTERFACE

pytestmark = slow

VERBS = [
    "Reliable/Transfer.*OfEverySize/PostSendOrdinary",
    "Reliable/Transfer.Immediates/PostSendOrdinary",
    "Reliable/Transfer.Atomics/PostSendOrdinary",
    "Empty.*",
    "Errors.AccessViolation*",
    "NotReady.LateReceive*",
    "NoAnswer.SequenceNumberAhead",
    "UnreliableConnection.Carries*",
    "Datagrams.Arrive*",
    "Datagrams.Burst*",
    "Multicast.Each*",
]
CONNECTION_MANAGER = ["Connection.Passes*", "Connection.Rejection*", "Connection.Disconnecting*", "Datagrams.Reach*"]

# RC sends, writes, reads, acknowledgements and atomics; UC sends and writes; UD sends.
EXPECTED_OPCODES = {*range(0x15), 0x20, 0x21, 0x22, 0x26, 0x27, 0x64, 0x65}
# Request, rejection, reply, ready, the two of a disconnection, and the two that find a UD queue pair.
EXPECTED_CM_MESSAGES = {0x10, *range(0x12, 0x19)}
# tshark would take a short message for one of these protocols, whatever it holds, and find it too short.
NO_GUESSES = ["--disable-protocol", "rpcordma", "--disable-heuristic", "mellanox_eoib"]
END_MARK = "no-more-packets"


def frames(capture):
    data, offset = capture.read_bytes(), 24
    while offset < len(data):
        (length,) = struct.unpack_from("=I", data, offset + 8)
        yield data[offset + 16 : offset + 16 + length]
        offset += 16 + length


def has_correct_icrc(frame):
    packet = bytearray(frame[14:-4])
    if packet[0] >> 4 == 4:
        udp, variant = 20, [1, 8, 10, 11]
    else:
        udp, variant = 40, [1, 2, 3, 7]
        packet[0] |= 0x0F
    for index in [*variant, udp + 6, udp + 7, udp + 12]:
        packet[index] = 0xFF
    return zlib.crc32(b"\xff" * 8 + packet) == int.from_bytes(frame[-4:], "little")


@pytest.mark.parametrize(("family", "mtu"), [("ipv4", 1500), ("ipv6", 9000)])
def test_tshark_finds_nothing_malformed(cluster, pair, family):
    home = pair[0]
    for node in pair:
        node.send_packets_singly()
    capture = home.fabric.folder / "capture.pcap"
    options = ["-q", "-P", "-B", 64, "-i", INTERFACE, "-f", "udp", "-w", capture]
    dumpcap = home.spawn(*home.host.as_administrator, "dumpcap", *options)
    dumpcap.wait_until(lambda: "File:" in dumpcap.output, "start capturing")
    cluster.run_suite(pair, "verbs", ":".join(VERBS), family)
    cluster.run_suite(pair, "cm", ":".join(CONNECTION_MANAGER), family)
    pair[1].host.administer(f"bash -c 'echo {END_MARK} >/dev/udp/{home.address()}/9'")
    dumpcap.wait_until(lambda: END_MARK.encode() in capture.read_bytes()[-100:], "write all it had captured")
    dumpcap.stop()

    def decode(condition, field="frame.number"):
        command = ["tshark", "-n", *NO_GUESSES, "-r", capture, "-Y", condition, "-T", "fields", "-e", field]
        output = home.spawn(*command).finish(180)
        return [int(line, 0) for line in output.splitlines() if line[:1].isdigit()]

    ours = list(frames(capture))[:-1]
    opcodes = decode(f"udp.dstport == {ROCE_PORT} && infiniband", "infiniband.bth.opcode")
    assert len(opcodes) == len(ours)
    assert EXPECTED_OPCODES - set(opcodes) == set()
    assert EXPECTED_CM_MESSAGES - set(decode("infiniband.mad", "infiniband.mad.attributeid")) == set()
    assert decode("_ws.malformed || _ws.expert.severity >= warning") == []
    assert [number for number, frame in enumerate(ours, 1) if not has_correct_icrc(frame)] == []
