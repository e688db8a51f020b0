"""Remote read and write through the connection manager. The server's program takes no part in either.

Usage: cm_read_write.py [ADDRESS], where ADDRESS is that of an RDMA interface of this machine.
"""

import multiprocessing
import sys

from anyverbs import RemoteBuffer, Work, cm

QUESTION = b"what is six times seven?"


def client(host: str, port: int) -> None:
    with cm.Id() as me:
        me.resolve_address(host, port)
        me.resolve_route()
        me.create_queue_pair()
        me.connect()
        offer = me.last_event.private_data
        question, answer = RemoteBuffer.from_bytes(offer[:24]), RemoteBuffer.from_bytes(offer[24:48])

        text = bytearray(question.length)
        me.post(Work.read(me.register_for_messages(text), question))
        me.send_completions.next().check()
        print(f"client read: {text.decode()}", flush=True)

        me.post(Work.write(me.register_for_messages(b"42"), answer))
        me.send_completions.next().check()
        me.disconnect()


def server(host: str) -> None:
    with cm.Id() as listener:
        listener.bind(host)
        listener.listen()
        multiprocessing.get_context("spawn").Process(target=client, args=listener.local_address).start()
        with listener.next_request() as peer:
            peer.create_queue_pair()
            answer = bytearray(2)
            readable, writable = peer.register_for_read(QUESTION), peer.register_for_write(answer)
            peer.accept(private_data=bytes(readable.remote()) + bytes(writable.remote()))
            while peer.next_event().type is not cm.EventType.DISCONNECTED:
                pass
            peer.disconnect()
    print(f"server was written: {answer.decode()}")


if __name__ == "__main__":
    server(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1")
