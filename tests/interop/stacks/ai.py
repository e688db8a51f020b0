"""What the tests of the AI stacks share."""

import re

import pytest

TIME_LIMIT_S = 90

on_each_card = pytest.mark.parametrize(
    ("nic", "link"), [("mlx5", "infiniband"), ("mlx5,mlx5", "ethernet"), ("generic", "infiniband")]
)


def checked_bytes(job):
    """Waits for the job to succeed, and returns how many bytes each host has compared, for those that compare."""
    reports = re.findall(r"^host(\d+): checked (\d+) bytes$", job.finish(TIME_LIMIT_S), re.MULTILINE)
    return {int(host): int(count) for host, count in reports}


class Stream:
    """A job that moves data without a pause while the test breaks its fabric. Its side is in jobs/meeting.py."""

    def __init__(self, fabric, job):
        self.fabric, self.job = fabric, job
        job.wait_until((fabric.folder / "ready-for-fault").exists, "start its stream", TIME_LIMIT_S)

    def cut(self, host, rail):
        """Returns the id of the rule."""
        return self.fabric.fault("set", f"port-down host={host} device=mlx5_{rail}")

    def wait_for(self, host, words):
        line = re.compile(rf"^host{host}: .*{re.escape(words)}", re.MULTILINE)
        self.job.wait_until(lambda: line.search(self.job.output), f"say '{words}' on host{host}", TIME_LIMIT_S)

    def finish(self):
        """Lets the job stream some more rounds on what is left of the fabric, and end."""
        (self.fabric.folder / "faults-done").touch()
        return checked_bytes(self.job)
