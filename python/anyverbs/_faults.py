"""Makes the software NIC fail in the middle of a test."""

from typing import Self

from anyverbs import _native


class Fault:
    """One rule of `anyverbs run --fault`, in force in this process until it is lifted or collected.

    Its counts and times start now. Raises InvalidArgumentError for a bad rule, and UnsupportedError on hardware.
    """

    def __init__(self, rule: str) -> None:
        self.rule = rule
        self._native = _native.Fault(rule)

    @property
    def fired(self) -> int:
        """How often it has fired, also after it is lifted."""
        return self._native.fired()

    def lift(self) -> None:
        """Ends it. A port that it has taken down comes up, and a device that it has killed takes calls again."""
        self._native.lift()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.lift()

    def __repr__(self) -> str:
        return f"Fault({self.rule!r})"
