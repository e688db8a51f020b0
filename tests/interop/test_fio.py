"""fio's rdma engine."""

import pytest

from bench.ports import LOOPBACK

BLOCKS = 128
BLOCK_BYTES = 16384


@pytest.mark.parametrize("verb", ["write", "read", "send"])
def test_fio(fabric, port, verb):
    # A forked job would end by _exit(), before the NIC writes its counters.
    job = ["fio", "--name=job", "--thread", "--ioengine=rdma", f"--port={port}"]
    job += [f"--bs={BLOCK_BYTES}", f"--size={BLOCKS * BLOCK_BYTES}"]
    # Only with send does the server see each block, and so only then can it check them.
    pattern = ["--verify=pattern", "--verify_pattern=0x0123456789abcdef"] if verb == "send" else []
    # fio asks for no retries when the receiver is not ready, so every receive is posted in advance.
    server = fabric.start("stdbuf", "-oL", *job, "--rw=read", f"--iodepth={BLOCKS}", *pattern)
    server.wait_until(lambda: "waiting for connection" in server.output, "listen")
    sending = ["--rw=write", "--iodepth=1", f"--hostname={LOOPBACK}", f"--verb={verb}", "--do_verify=0"]
    assert "err= 0" in fabric.run(*job, *sending, *pattern)
    assert "err= 0" in server.finish()
    fabric.assert_carried(request_bytes=BLOCKS * BLOCK_BYTES)
