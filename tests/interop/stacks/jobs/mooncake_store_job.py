"""Host 0 puts objects in a Mooncake store whose memory is on host 1, and both get them. Usage: ... MASTER_PORT"""

import socket
import sys

from meeting import HOST, exchange
from mooncake.store import MooncakeDistributedStore
from payload import check, payload

SIZES = [1, 8, 4095, 65537, 1 << 20, 4 << 20]
MEMORY_BYTES = 64 << 20


def succeed(status):
    if status != 0:
        raise SystemExit(f"Mooncake returned {status}")


def main(master_port):
    store = MooncakeDistributedStore()
    lent = MEMORY_BYTES if HOST == 1 else 0
    succeed(store.setup(socket.gethostname(), "P2PHANDSHAKE", lent, MEMORY_BYTES, "rdma", "", f"host0:{master_port}"))
    objects = {f"object-{size}": payload(size, size) for size in SIZES}
    exchange("joined")
    if HOST == 0:
        for key, value in objects.items():
            succeed(store.put(key, value))
    exchange("put")
    for key, value in objects.items():
        check(key, store.get(key), value)
    print(f"checked {sum(SIZES)} bytes", flush=True)
    exchange("done")
    succeed(store.close())


main(sys.argv[1])
