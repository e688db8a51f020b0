"""A prefill server on host 0 writes the pages of a KV cache to a decoder on host 1, over two rails. It needs NumPy.

Here one rail fails in the middle of the transfer:

    FAULT='port-down host=0 device=mlx5_0 op=write nth=50'
    anyverbs run --hosts 2 --nic mlx5,mlx5 --fault "$FAULT" -- python kv_rails.py
"""

import json
import os
import time

import numpy as np
from numpy.typing import NDArray

import anyverbs

PORT = 7471
LAYERS, PAGES, PAGE_SHAPE = 8, 128, (2, 16, 8, 64)  # Keys and values, tokens, heads, features: 32 KiB.
COMPUTED = list(range(0, PAGES, 2))  # Where the request's pages lie on the prefill server.
FREE = list(range(PAGES - 1, 0, -2))  # Where the decoder has room for them.
Cache = dict[str, NDArray[np.float16]]


def make_cache(seed: int) -> Cache:
    chance = np.random.default_rng(seed)
    return {f"layer.{n}": chance.random((PAGES, *PAGE_SHAPE), np.float32).astype(np.float16) for n in range(LAYERS)}


def push(cache: Cache, decoder: anyverbs.Connection) -> None:
    theirs, free = decoder.receive_remote_tensors(), json.loads(decoder.receive())
    transfer = decoder.start_write(cache, theirs, pages=COMPUTED, remote_pages=free, notify=b"request 7")
    transfer.wait()  # A real server would compute the next request first.


def take(cache: Cache, prefill: anyverbs.Connection) -> bytes:
    with prefill.register(cache, anyverbs.Access.REMOTE_WRITE) as tensors:
        prefill.send(tensors.remote())
        prefill.send(json.dumps(FREE).encode())
        return prefill.receive()


def connect_to_prefill() -> anyverbs.Connection:
    for _ in range(600):
        try:
            return anyverbs.connect("host0", PORT, devices=anyverbs.devices())
        except ConnectionRefusedError:  # It is still starting.
            time.sleep(0.1)
    raise SystemExit("the prefill server has not started in a minute")


def main(host: int) -> None:
    cache = make_cache(host)
    if host == 0:
        with anyverbs.listen("", PORT, devices=anyverbs.devices()) as listener, listener.accept() as decoder:
            push(cache, decoder)
            decoder.receive()
        return
    with connect_to_prefill() as prefill:
        request = take(cache, prefill).decode()
        rails = ", ".join(prefill.devices)
        prefill.send(b"thanks")
    for layer, computed in make_cache(0).items():
        np.testing.assert_equal(cache[layer][FREE], computed[COMPUTED])
    print(f"{request} has its {LAYERS * len(FREE)} pages, all correct. Rails left: {rails}")


if __name__ == "__main__":
    main(int(os.environ["ANYVERBS_HOST"]))
