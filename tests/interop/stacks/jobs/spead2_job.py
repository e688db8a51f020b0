"""host0 sends numbered heaps to a multicast group, and host1 checks each."""

import os
import time
from pathlib import Path

import numpy as np
import spead2
import spead2.recv
import spead2.send

HEAPS = 500
WORDS = np.arange(65536, dtype=np.uint32)
HOST = int(os.environ["ANYVERBS_HOST"])
WAY = {"endpoints": [("239.255.88.88", 8876)], "interface_address": f"127.100.0.{HOST + 1}"}


def wait_for(file):
    while not Path(file).exists():
        time.sleep(0.001)


def receive():
    stream = spead2.recv.Stream(spead2.ThreadPool(), spead2.recv.StreamConfig(), spead2.recv.RingStreamConfig(heaps=64))
    stream.add_udp_ibv_reader(spead2.recv.UdpIbvConfig(**WAY))
    group, count = spead2.ItemGroup(), 0
    Path("room-0").touch()
    for heap in stream:
        for item in group.update(heap).values():
            assert np.array_equal(item.value, WORDS + count)
            count += 1
            Path(f"room-{count}").touch()
    assert count == HEAPS
    print(f"checked {count * WORDS.nbytes} bytes")


def send():
    stream = spead2.send.UdpIbvStream(spead2.ThreadPool(), spead2.send.StreamConfig(), spead2.send.UdpIbvConfig(**WAY))
    group = spead2.send.ItemGroup()
    item = group.add_item(0x1000, "words", "", shape=WORDS.shape, dtype=WORDS.dtype)
    for count in range(HEAPS):
        wait_for(f"room-{max(0, count - 8)}")  # Nothing else slows a sender of raw frames.
        item.value = WORDS + count
        stream.send_heap(group.get_heap())
    stream.send_heap(group.get_end())


(send, receive)[HOST]()
