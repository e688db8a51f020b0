"""fio's rdma engine."""

import pytest

from bench.ports import LOOPBACK

TOTAL_BYTES = 16 << 20


@pytest.mark.parametrize("verb", ["write", "read", "send"])
def test_fio(fabric, port, verb):
    job = ["fio", "--name=job", "--ioengine=rdma", f"--port={port}", "--bs=64k", f"--size={TOTAL_BYTES}"]
    # Only with send does the server see each block, and so only then can it check them.
    pattern = ["--verify=pattern", "--verify_pattern=0x0123456789abcdef"] if verb == "send" else []
    server = fabric.start("stdbuf", "-oL", *job, "--rw=read", "--iodepth=16", *pattern)
    server.wait_until(lambda: "waiting for connection" in server.output, "listen")
    sending = ["--rw=write", "--iodepth=1", f"--hostname={LOOPBACK}", f"--verb={verb}", "--do_verify=0"]
    assert "err= 0" in fabric.run(*job, *sending, *pattern)
    server.finish()
    fabric.assert_carried(request_bytes=TOTAL_BYTES)
