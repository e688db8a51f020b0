"""A Ceph client. `prepare OSD_UUID...` declares the OSDs; `write` and `read` store objects and check them."""

import json
import random
import sys
import time

import rados

POOL = "objects"
SIZES = [1, 4096, 100_000, 1 << 20, 4 << 20] * 3


def tell_monitor(cluster, prefix, **arguments):
    status, output, message = cluster.mon_command(json.dumps({"prefix": prefix, "format": "json", **arguments}), b"")
    if status != 0:
        sys.exit(f"{prefix}: {message}")
    return output


def objects():
    return {f"object{index}": random.Random(index).randbytes(size) for index, size in enumerate(SIZES)}


def prepare(cluster, *uuids):
    for number, uuid in enumerate(uuids):
        tell_monitor(cluster, "osd new", uuid=uuid, id=number)


def write(cluster):
    # A pool that is made earlier acknowledges writes with fewer copies.
    while not all(osd["up"] for osd in json.loads(tell_monitor(cluster, "osd dump"))["osds"]):
        time.sleep(0.1)
    cluster.create_pool(POOL)
    with cluster.open_ioctx(POOL) as pool:
        for name, content in objects().items():
            pool.write_full(name, content)
    print(f"wrote {sum(SIZES)} bytes")


def read(cluster):
    with cluster.open_ioctx(POOL) as pool:
        for name, content in objects().items():
            if pool.read(name, len(content) + 1) != content:
                sys.exit(f"{name} has changed")
    print(f"read {sum(SIZES)} correct bytes")


if __name__ == "__main__":
    with rados.Rados(conffile="ceph.conf") as connected:
        {"prepare": prepare, "write": write, "read": read}[sys.argv[1]](connected, *sys.argv[2:])
