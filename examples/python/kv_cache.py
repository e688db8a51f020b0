"""A key-value cache of tensors, served by one-sided reads. It needs NumPy.

The server sends each client an index, once. After that a lookup is an RDMA read straight into the client's array, and
the server's program does nothing.
"""

import asyncio
import json
import multiprocessing

import numpy as np
from numpy.typing import NDArray

import anyverbs

Tensor = NDArray[np.float16]
LAYERS, SHAPE = 8, (2, 16, 128, 64)  # Keys and values, heads, tokens, features.


def compute(layer: int) -> Tensor:
    return np.random.default_rng(layer).standard_normal(SHAPE).astype(np.float16)


class Cache:
    """The client's side."""

    def __init__(self, connection: anyverbs.Connection, index: bytes) -> None:
        self.connection = connection
        self.index = json.loads(index)

    async def get(self, key: str) -> Tensor:
        entry = self.index[key]
        tensor: Tensor = np.empty(entry["shape"], entry["dtype"])
        remote = anyverbs.RemoteBuffer.from_bytes(bytes.fromhex(entry["remote"]))
        await self.connection.read_async(self.connection.register(tensor), remote)
        return tensor


async def fetch_all(port: int) -> None:
    async with await anyverbs.connect_async("", port) as connection:
        cache = Cache(connection, await connection.receive_async())
        tensors = await asyncio.gather(*(cache.get(f"layer-{layer}") for layer in range(LAYERS)))
    for layer, tensor in enumerate(tensors):
        np.testing.assert_array_equal(tensor, compute(layer))
    print(f"read {len(tensors)} tensors, {sum(tensor.nbytes for tensor in tensors) >> 20} MiB, all correct")


def client(port: int) -> None:
    asyncio.run(fetch_all(port))


def server() -> int | None:
    tensors = {f"layer-{layer}": compute(layer) for layer in range(LAYERS)}
    with anyverbs.listen() as listener:
        process = multiprocessing.get_context("spawn").Process(target=client, args=(listener.local_address.port,))
        process.start()
        with listener.accept() as connection:
            regions = {key: connection.register(tensor, anyverbs.Access.REMOTE_READ) for key, tensor in tensors.items()}
            index = {
                key: {"shape": tensor.shape, "dtype": tensor.dtype.str, "remote": bytes(regions[key].remote()).hex()}
                for key, tensor in tensors.items()
            }
            connection.send(json.dumps(index).encode())
            connection.flush()
            process.join()
    return process.exitcode


if __name__ == "__main__":
    raise SystemExit(server())
