"""What send() has accepted arrives when the process ends normally, or the sender is told."""

import subprocess
import sys
import time

import pytest
from harness import PATIENCE, connect_pair, finish, start

import anyverbs as av

WORKER = """
import concurrent.futures, multiprocessing, sys, threading, time
import anyverbs

def send():
    global connection
    connection = anyverbs.connect("", int(sys.argv[1]))
    connection.send(bytes(100_000))

def send_from_a_late_thread():
    threading.Timer(0.1, send).start()

def send_again_from_a_late_thread():
    send()
    threading.Timer(0.5, connection.send, [bytes(100_000)]).start()

def in_a_process(context, work):
    context.Process(target=work).start()

def in_a_pool(context, work):
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        pool.submit(work).result()

if __name__ == "__main__":
    globals()[sys.argv[3]](multiprocessing.get_context(sys.argv[2]), globals()[sys.argv[4]])
"""


def expect_late(connection, messages):
    """The sender has had the time to end, and with no buffer a long message is read only when the receiver asks."""
    for _ in range(messages):
        time.sleep(0.4)
        assert connection.receive(PATIENCE) == bytes(100_000)


@pytest.mark.parametrize(
    ("method", "place", "work", "messages"),
    [
        ("fork", "in_a_process", "send", 1),
        ("forkserver", "in_a_process", "send", 1),
        ("spawn", "in_a_process", "send", 1),
        ("fork", "in_a_pool", "send", 1),
        ("fork", "in_a_process", "send_from_a_late_thread", 1),
        ("fork", "in_a_process", "send_again_from_a_late_thread", 2),
    ],
)
def test_a_workers_messages_outlast_it(tmp_path, method, place, work, messages):
    (tmp_path / "worker.py").write_text(WORKER)
    with av.listen(receive_buffer=0) as listener:
        command = [sys.executable, tmp_path / "worker.py", str(listener.local_address.port), method, place, work]
        program = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        with listener.accept(PATIENCE) as connection:
            expect_late(connection, messages)
            assert finish(program) == ""


def test_a_message_from_the_last_exit_handler_arrives(tmp_path):
    script = """
import atexit, sys, threading
atexit.register(lambda: connection.send(bytes(100_000)))
import anyverbs
connection = anyverbs.connect("", int(sys.argv[1]))
threading.Thread(target=connection.receive, daemon=True).start()
"""
    with av.listen(receive_buffer=0) as listener:
        command = [sys.executable, "-c", script, str(listener.local_address.port)]
        program = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        with listener.accept(PATIENCE) as connection:
            expect_late(connection, 1)
            assert finish(program) == ""


def test_closing_warns_of_a_message_that_the_peer_left_unread():
    with av.listen() as listener:
        peer = start(
            "import os; c = av.connect('', int(sys.argv[1]), receive_buffer=0)\n"
            "print(flush=True); input(); os._exit(0)",
            listener.local_address.port,
        )
        connection = listener.accept(PATIENCE)
    peer.stdout.readline()
    connection.send(bytes(100_000))
    peer.communicate("\n", PATIENCE)
    with pytest.warns(RuntimeWarning, match="ended before all that it sent"):
        connection.close()


@pytest.mark.filterwarnings("error")
def test_closing_is_quiet_once_the_loss_is_accepted():
    near, _far = connect_pair()
    near.send(bytes(100_000))
    near.disconnect()
    near.close()
    assert near.closed
