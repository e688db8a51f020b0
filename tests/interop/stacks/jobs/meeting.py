"""How the hosts of a job, and its test, hand small values to one another: by files in the current folder."""

import itertools
import os
import pickle
import time
from pathlib import Path

HOST = int(os.environ["ANYVERBS_HOST"])
PEER = 1 - HOST
TIME_LIMIT_S = 80
WARM_ROUNDS = 16
ROUNDS_AFTER_FAULT = 32  # More than either host may be ahead of the other.


def until(attempt, what):
    """Repeats the attempt until it gives something true, and leaves the cores to others meanwhile."""
    deadline = time.monotonic() + TIME_LIMIT_S
    while not (result := attempt()):
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up waiting for {what}")
        time.sleep(0.0005)
    return result


def publish(name, value=None):
    draft = Path(f"{name}.draft")
    draft.write_bytes(pickle.dumps(value))
    draft.rename(name)


def fetch(name):
    until(Path(name).exists, name)
    return pickle.loads(Path(name).read_bytes())


def exchange(name, value=None):
    """Returns the other host's value, and so is a barrier too."""
    publish(f"{name}-{HOST}", value)
    return fetch(f"{name}-{PEER}")


def rounds_through_a_fault():
    """Numbers rounds without a pause: before the test sets its fault, while it does, and for a while after."""
    last = Path("last-round")
    for number in itertools.count():
        if HOST == 0 and number == WARM_ROUNDS:
            publish("ready-for-fault")
        if HOST == 0 and not last.exists() and Path("faults-done").exists():
            publish(last, number + ROUNDS_AFTER_FAULT)
        if last.exists() and number > fetch(last):
            return
        yield number
