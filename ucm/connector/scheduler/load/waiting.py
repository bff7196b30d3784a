"""How a search waits without blocking the engine.

A search is written as generators that yield whatever they wait for, so it can span vLLM's steps.
"""

from collections.abc import Generator
from typing import NamedTuple, Protocol

from ucm import runtime


class Awaited(Protocol):
    """Anything that a search can wait for, such as a call to the store."""

    @property
    def done(self) -> bool: ...


class Wait(NamedTuple):
    """What a generator yields. It is resumed once `awaited` is done."""

    awaited: Awaited
    is_long: bool  # The wait is too long to be worth holding up the current step.


Steps = Generator[Wait, None, None]


class Delay:
    """Is done after a number of seconds."""

    def __init__(self, seconds: float) -> None:
        self._until = runtime.now() + seconds

    @property
    def done(self) -> bool:
        return runtime.now() >= self._until


class SearchClock:
    """Limits a search's total wait for storage, and the time that it hashes in each engine step."""

    def __init__(self, timeout: float) -> None:
        """The search may wait `timeout` seconds for storage."""
        self.hash_until = 0.0  # Hashing stops at this time, and goes on in the next step.
        self._timeout = timeout
        self._deadline = runtime.now() + timeout

    @property
    def seconds_left(self) -> float:
        """How much longer the search may wait for storage."""
        return max(self._deadline - runtime.now(), 0.0)

    @property
    def done(self) -> bool:
        """Whether the wait of `await_hashing_time` is over, because there is time for hashing."""
        return runtime.now() < self.hash_until

    def restart(self) -> None:
        """Give the search its whole time for storage again."""
        self._deadline = runtime.now() + self._timeout

    def await_hashing_time(self) -> Steps:
        """Wait for the next step if this step's time for hashing is used up."""
        began = runtime.now()
        if began >= self.hash_until:
            yield Wait(self, is_long=True)
            self._deadline += runtime.now() - began  # This was no wait for storage.
