"""Reads a capture of RoCEv2 by the specification, and asserts that each header and checksum in it is right."""

import ipaddress
import struct
import zlib
from types import SimpleNamespace

RC, UC, UD, XRC, DC, SRD = 0x00, 0x20, 0x60, 0xA0, 0xC0, 0xE0

# By the low five bits of an opcode.
OPERATIONS = [
    *(f"{verb} {part}" for verb in ("send", "write") for part in ["first", "middle", "last", "last+", "only", "only+"]),
    "read",
    *(f"response {part}" for part in ("first", "middle", "last", "only")),
    *("ack", "atomic ack", "compare swap", "fetch add", None, "send last-", "send only-"),
    *[None] * 6,
    *("masked swap", "masked add"),
]
ANSWERS = range(13, 19)


def ones_complement_sum(data):
    return sum(struct.unpack(f"!{len(data) // 2}H", data)) % 0xFFFF


def read_transport(body, packet):
    def take(layout):
        nonlocal body
        values, body = struct.unpack_from(layout, body), body[struct.calcsize(layout) :]
        return values

    opcode, bits, partition, packet.qp, psn = take("!BBHII")
    assert (partition, bits & 15, packet.qp >> 24) == (0xFFFF, 0, 0)
    code = opcode & 31
    packet.transport, packet.operation, packet.is_answer = opcode - code, OPERATIONS[code], code in ANSWERS
    packet.opcode, packet.psn, packet.solicited, packet.wants_ack = opcode, psn & 0xFFFFFF, bits >> 7, psn >> 31
    if packet.transport == UD:
        packet.qkey, packet.source_qp = take("!II")
    elif packet.transport == XRC and not packet.is_answer:
        (packet.srq,) = take("!I")
    elif packet.transport in (DC, SRD):
        packet.session, packet.generation, source, packet.access_key = take("!QIIQ")
        packet.source_qp = source >> 8
    if packet.operation in ("write first", "write only", "write only+", "read"):
        packet.address, packet.key, packet.total = take("!QII")
    elif packet.operation in ("compare swap", "fetch add"):
        packet.address, packet.key, packet.value, packet.compare = take("!QIQQ")
    elif packet.operation in ("masked swap", "masked add"):
        packet.address, packet.key, packet.value, packet.compare = take("!QIQQ")
        packet.masks, (packet.total,) = take("!QQ"), take("!I")
    elif packet.is_answer and packet.operation != "response middle":
        packet.syndrome, packet.messages = divmod(take("!I")[0], 1 << 24)
    if packet.operation == "atomic ack":
        (packet.value,) = take("!Q")
    if packet.operation[-1] in "+-":
        (packet.immediate,) = take("!I")
    assert len(body) % 4 == 0
    packet.payload = body[: len(body) - (bits >> 4 & 3)]
    assert packet.operation.startswith(("send", "write", "response")) or not body


def read_frame(frame):
    ip = bytearray(frame[14:])
    if frame[12:14] == b"\x08\x00":
        udp, source, destination, variant = 20, ip[12:16], ip[16:20], [1, 8, 10, 11]
        assert (ip[0], int.from_bytes(ip[2:4]), ip[9], ones_complement_sum(ip[:20])) == (0x45, len(ip), 17, 0)
    else:
        udp, source, destination, variant = 40, ip[8:24], ip[24:40], [1, 2, 3, 7]
        assert (frame[12:14], ip[0] >> 4, int.from_bytes(ip[4:6]), ip[6]) == (b"\x86\xdd", 6, len(ip) - 40, 17)
        assert ones_complement_sum(ip[8:] + struct.pack("!HH", 17, len(ip) - 40)) == 0
        ip[0] |= 15
    assert struct.unpack_from("!HH", ip, udp + 2) == (4791, len(ip) - udp)
    packet = SimpleNamespace(source=ipaddress.ip_address(bytes(source)), to=ipaddress.ip_address(bytes(destination)))
    read_transport(bytes(ip[udp + 8 : -4]), packet)
    for index in [*variant, udp + 6, udp + 7, udp + 12]:
        ip[index] = 0xFF
    assert zlib.crc32(b"\xff" * 8 + ip[:-4]) == int.from_bytes(ip[-4:], "little")
    return packet


def read_capture(path):
    data = path.read_bytes()
    magic, major, minor, _, longest, link = struct.unpack_from("=IHHQII", data)
    assert (magic, major, minor, link) == (0xA1B23C4D, 2, 4, 1)
    packets, offset = [], 24
    while offset < len(data):
        seconds, nanoseconds, stored, length = struct.unpack_from("=IIII", data, offset)
        offset += 16 + stored
        assert stored == length <= longest
        assert offset <= len(data)
        packets.append(read_frame(data[offset - stored : offset]))
        packets[-1].time = seconds + nanoseconds / 1e9
    return packets
