import asyncio
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import anyverbs as av

ROOT = Path(__file__).parents[2]
PATIENCE = 30
EVERYTHING = av.Access.REMOTE_READ | av.Access.REMOTE_WRITE | av.Access.REMOTE_ATOMIC


class Link:
    """Two connected queue pairs of one domain. `near` ends in `sent`, and `far` in `received`."""

    def __init__(self, device=None, **options):
        self.device = av.Device(device)
        self.domain = av.ProtectionDomain(self.device)
        self.sent, self.received = av.CompletionQueue(self.device), av.CompletionQueue(self.device)
        self.near = av.QueuePair(self.domain, self.sent, **options)
        self.far = av.QueuePair(self.domain, self.received, **options)
        self.near.connect(self.far.address)
        self.far.connect(self.near.address)

    def register(self, buffer, access=None):
        return av.MemoryRegion(self.domain, buffer, access)

    def run(self, work):
        self.near.post(work)
        return self.sent.next(PATIENCE).check()

    def deliver(self, id=None):
        """Makes one completion in `received`."""
        self.far.post(av.Receive(id=id))
        self.run(av.Work.send())


def connect_pair(**options):
    async def both(listener):
        port = listener.local_address.port
        return await asyncio.gather(av.connect_async("", port, PATIENCE, **options), listener.accept_async(PATIENCE))

    with av.listen(**options) as listener:
        return asyncio.run(both(listener))


def start(script, *arguments):
    """Another Python process, with `av` and the harness at hand."""
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\nfrom harness import *\n"
    command = [sys.executable, "-X", "dev", "-c", prelude + textwrap.dedent(script), *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    """The output of a process that must succeed and complain of nothing."""
    try:
        output, errors = process.communicate(timeout=2 * PATIENCE)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, "")
    return output


def until_asleep(thread_folder):
    """Waits until a thread, given by its folder in /proc, has been seen sleeping a few times in a row."""
    deadline, seen = time.monotonic() + PATIENCE, 0
    while seen < 3:
        assert time.monotonic() < deadline
        seen = seen + 1 if Path(thread_folder, "stat").read_text().rpartition(")")[2].split()[0] == "S" else 0
        time.sleep(0.002)
