import errno
import gc
import ipaddress
import json
import struct
import subprocess
import sys
import textwrap

import pytest
from harness import PATIENCE, ROOT

import anyverbs as av
from anyverbs import Receive, Work, ethernet
from anyverbs.__main__ import PROGRAM
from anyverbs.ethernet import Flow, Match

# The link type is fixed when a process first sees a device, so each script has a process of its own.
PRELUDE = f"""
import sys
sys.path.insert(0, {str(ROOT / "tests/python")!r})
from test_ethernet import *
"""


def udp(to, port=2000, payload=b"x" * 30, vlan=b""):
    network = struct.pack("!BBH4xBB2x8B", 0x45, 0, 28 + len(payload), 64, 17, 10, 0, 0, 1, 10, 0, 0, 2)
    return to + bytes(6) + vlan + b"\x08\x00" + network + struct.pack("!4H", 1, port, 8 + len(payload), 0) + payload


class Station:
    def __init__(self, **options):
        self.device = av.Device()
        self.mac, self.domain = ethernet.mac(self.device), av.ProtectionDomain(self.device)
        self.completions = av.CompletionQueue(self.device, frames=True)
        self.pair = av.QueuePair(self.domain, self.completions, transport="raw_packet", **options)

    def send(self, frame, **options):
        self.pair.post(Work.send(av.MemoryRegion(self.domain, frame), **options))
        return self.completions.next(PATIENCE).check()

    def post(self, queue=None, size=2048):
        region = av.MemoryRegion(self.domain, bytearray(size))
        (queue or self.pair).post(Receive(region, id=region))

    def take(self):
        self.last = self.completions.next(PATIENCE).check()
        return bytes(self.last.id.memory[self.last.offset :][: self.last.length])


def run(script, *options, nic="mlx5"):
    command = [PROGRAM, "run", "--nic", nic, "--link", "ethernet", *options, "--", sys.executable, "-X", "dev", "-c"]
    result = subprocess.run(
        [*command, PRELUDE + textwrap.dedent(script)], capture_output=True, text=True, timeout=60, check=False
    )
    assert result.returncode == 0, result.stderr
    return result


def steer_tag_and_count():
    sender, receiver = Station(), Station(strips_vlan=True)
    counter = ethernet.FlowCounter(receiver.device)
    match = Match(destination_mac=receiver.mac.hex(":"), source_ip=ipaddress.ip_network("10.0.0.0/8"), protocol="udp")
    Flow(receiver.pair, match, tag=9, counter=counter)
    gc.collect()
    receiver.post()
    sender.send(udp(receiver.mac, vlan=b"\x81\x00\x00\x07"), checksummed=True)
    assert receiver.take().endswith(b"x" * 30)
    assert (receiver.last.tag, receiver.last.vlan, receiver.last.checksums_ok) == (9, 7, True)
    assert counter.read() == (1, 80)


def segment():
    sender, receiver = Station(header_size=64), Station()
    with Flow(receiver.pair, Match(protocol="tcp", destination_port=(0x50, 0xFFF0))):
        for _ in range(3):
            receiver.post()
        header = bytearray(udp(receiver.mac, 0x55, bytes(12)))
        header[23], header[46] = 6, 0x50
        payload = bytes(range(250)) * 10
        assert sender.send(payload, header=header, mss=1000).opcode is av.Opcode.SEGMENTED_SEND
        assert b"".join(receiver.take()[54:] for _ in range(3)) == payload


def refuse():
    pair = Station().pair
    Flow(pair, Match(ether_type=0x86DD, protocol=58))
    for words, options in {
        "'02:00' is not a MAC": {"match": Match(source_mac="02:00")},
        "'host.example'": {"match": Match(source_ip="host.example")},
        "is empty": {"match": Match(source_ip=" ")},
        "70000": {"match": Match(protocol="udp", source_port=70000)},
        "needs the protocol": {"inner": Match(source_port=1)},
        "tag_id is 0x1000000": {"tag": 1 << 24},
    }.items():
        with pytest.raises((av.InvalidArgumentError, OverflowError), match=words):
            Flow(pair, **options)


def spread():
    sender, receiver = Station(), Station()
    queues = [ethernet.WorkQueue(receiver.domain, receiver.completions, 64) for _ in range(2)]
    for queue in queues * 40:
        receiver.post(queue)
    Flow(rss := ethernet.RssQueuePair(receiver.domain, queues), kind="all_default")
    for port in range(40):
        sender.send(udp(receiver.mac, port))
        assert receiver.take() == udp(receiver.mac, port)
    rss.close()


@pytest.mark.parametrize("nic", ["generic", "mlx5"])
@pytest.mark.parametrize("part", [steer_tag_and_count, segment, refuse, spread])
def test_api(nic, part):
    run(f"{part.__name__}()", "--check", nic=nic)


def test_a_multi_packet_receive_keeps_its_buffer_to_the_end():
    run("""
        sender, receiver = Station(), Station()
        receiver.completions = av.CompletionQueue(receiver.device, frames=True)
        queue = ethernet.WorkQueue(receiver.domain, receiver.completions, stride_size=64, strides=512)
        receiver.post(queue, 64 * 512)
        Flow(rss := ethernet.RssQueuePair(receiver.domain, [queue]), kind="all_default")
        frames = [udp(receiver.mac, port, bytes(20)) for port in range(512)]
        for frame in frames:
            sender.send(frame)
        subprocess.run(["sleep", "0.05"], check=True)  # So that all of them wait in the completion queue.
        for frame in frames:
            assert (receiver.take(), receiver.last.is_last) == (frame, frame is frames[-1])
            del receiver.last
    """)


def test_a_multi_packet_queue_flushes_in_error_and_survives_resets_beside_posts():
    run("""
        sender, receiver = Station(), Station()
        receiver.completions = av.CompletionQueue(receiver.device, frames=True)
        queue = ethernet.WorkQueue(receiver.domain, receiver.completions, stride_size=64, strides=512)
        Flow(rss := ethernet.RssQueuePair(receiver.domain, [queue]), kind="all_default")
        queue.post(Receive(av.MemoryRegion(sender.domain, bytearray(64 * 512))))
        sender.send(udp(receiver.mac))
        assert not receiver.completions.next(PATIENCE).ok
        receiver.post(queue, 64 * 512)
        assert receiver.completions.next(PATIENCE).status is av.Status.FLUSHED

        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(1) as other:
            for port in range(3000):
                resetting = other.submit(queue.reset)
                receiver.post(queue, 64 * 512)
                resetting.result()
                receiver.post(queue, 64 * 512)
                sender.send(udp(receiver.mac, port))
                assert receiver.take() == udp(receiver.mac, port)
    """)


def test_recovery_from_a_failed_send_releases_the_receives():
    run("""
        station = Station()
        inbox = bytearray(100)
        station.pair.post(Receive(av.MemoryRegion(station.domain, inbox)))
        with pytest.raises(av.WorkError):
            station.send(b"short")
        station.pair.move_to("ready_to_send")
        gc.collect()
        inbox.clear()
    """)


def test_a_duplicate_is_not_lost_to_a_busy_receiver():
    run(
        """
        sender, receiver = Station(send_depth=4096), Station()
        counter = ethernet.FlowCounter(receiver.device)
        for priority in range(3):
            Flow(receiver.pair, priority=priority, traps=False, counter=counter)
        frame = av.MemoryRegion(sender.domain, udp(receiver.mac))
        sender.pair.post([Work.send(frame, signaled=i == 1999) for i in range(2000)])
        sender.completions.next(PATIENCE).check()
        assert counter.read().frames == 3 * 2 * 2000
        """,
        "--fault=duplicate",
    )


def test_infiniband_has_none(link):
    with pytest.raises(av.UnsupportedError, match="Ethernet") as caught:
        av.QueuePair(link.domain, link.sent, transport="raw_packet")
    assert caught.value.errno == errno.EOPNOTSUPP


def test_losses_are_explained():
    errors = run(
        """
        sender, receiver = Station(), Station()
        sender.send(udp(receiver.mac))
        sender.send(udp(receiver.mac, payload=bytes(9000)))
        Flow(receiver.pair, kind="all_default")
        sender.send(udp(receiver.mac))
        receiver.send(udp(receiver.mac))
        receiver.completions.poll()
        """,
        "--explain=all",
    ).stderr
    for words in ("no flow rule matches", "MTU of 9000", "no receive is posted", "ALLOW_SELF_LOOPBACK_UC"):
        assert words in errors


def test_check_advises_of_the_privilege():
    assert "CAP_NET_RAW" in run("Station()", "--check").stderr


def test_pcap_has_the_frames_as_they_left(tmp_path):
    capture = tmp_path / "frames.pcap"
    run("Station().send(udp(b'abcdef'))", "--pcap", capture)
    assert capture.read_bytes()[24 + 16 :] == udp(b"abcdef")


def test_top_shows_the_traffic():
    output = run("""
        sender, receiver = Station(), Station()
        Flow(receiver.pair, kind="all_default")
        receiver.post()
        sender.send(udp(receiver.mac))
        receiver.take()
        subprocess.run([PROGRAM, "top", "--json"], check=True)
    """).stdout
    pairs = [pair for process in json.loads(output)["processes"] for pair in process["queue_pairs"]]
    rows = sorted((pair["type"], pair["requests"], pair["receives"]) for pair in pairs)
    assert rows == [
        ("RAW", 0, 1),
        ("RAW", 1, 0),
    ]
