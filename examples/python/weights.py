"""A trainer on host 0 offers its weights, and a worker on each other host pulls them. It needs NumPy.

    anyverbs run --hosts 4 -- python weights.py

With PyTorch, pass model.state_dict() in the place of the arrays.
"""

import os
import time

import numpy as np
from numpy.typing import NDArray

import anyverbs

PORT = 7471
Weights = dict[str, NDArray[np.float32]]


def make_model(seed: int) -> Weights:
    chance = np.random.default_rng(seed)
    shapes = {f"layer.{n}.{name}": shape for n in range(8) for name, shape in (("weight", (512, 512)), ("bias", 512))}
    return {name: chance.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def offer(model: Weights, workers: list[anyverbs.Connection]) -> None:
    weights = workers[0].register(model, anyverbs.Access.REMOTE_READ)
    for worker in workers:
        worker.send(weights.remote())
    for worker in workers:
        worker.receive()


def pull(model: Weights, trainer: anyverbs.Connection) -> None:
    trainer.read(model, trainer.receive_remote_tensors(), notify=b"done")


def connect_to_trainer() -> anyverbs.Connection:
    for _ in range(600):
        try:
            return anyverbs.connect("host0", PORT)
        except ConnectionRefusedError:  # It is still starting.
            time.sleep(0.1)
    raise SystemExit("the trainer has not started in a minute")


def main(host: int, hosts: int) -> None:
    model = make_model(host)
    if host == 0:
        with anyverbs.listen("", PORT) as listener:
            offer(model, [listener.accept() for _ in range(hosts - 1)])
        print(f"{hosts - 1} workers have the weights")
        return
    with connect_to_trainer() as trainer:
        pull(model, trainer)
    np.testing.assert_equal(model, make_model(0))
    print(f"pulled {len(model)} tensors, all correct")


if __name__ == "__main__":
    main(int(os.environ["ANYVERBS_HOST"]), int(os.environ["ANYVERBS_HOSTS"]))
