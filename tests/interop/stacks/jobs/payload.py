"""Data that differs from message to message and along each one, so that a misplaced or stale byte shows."""

import hashlib


def payload(label, size):
    return hashlib.shake_128(str(label).encode()).digest(size)


def check(what, received, expected):
    if received != expected:
        pairs = enumerate(zip(received, expected, strict=False))
        first = next((offset for offset, (got, wanted) in pairs if got != wanted), min(len(received), len(expected)))
        raise SystemExit(f"{what}: wrong from byte {first}; {len(received)} bytes came, of {len(expected)}")
