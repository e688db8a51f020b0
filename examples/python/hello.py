"""Moves an array from one process into another's memory, by RDMA write."""

import multiprocessing
from array import array

import anyverbs


def writer(host: str, port: int) -> None:
    with anyverbs.connect(host, port) as connection:
        squares = connection.register(array("d", [n * n for n in range(8)]))
        connection.write(squares, connection.receive_remote())
        connection.send(b"written")


if __name__ == "__main__":
    listener = anyverbs.listen()
    multiprocessing.get_context("spawn").Process(target=writer, args=("", listener.local_address.port)).start()
    numbers = array("d", [0] * 8)
    with listener.accept() as connection, connection.register(numbers, anyverbs.Access.REMOTE_WRITE) as region:
        connection.send(region.remote())
        connection.receive()
    print(f"{numbers.tolist()} arrived over the {anyverbs.backend()} backend")
