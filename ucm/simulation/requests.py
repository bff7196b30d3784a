"""The requests that a replay runs through, whichever kind of file they were read from."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from xxhash import xxh3_64_intdigest


class TraceError(ValueError):
    """A trace cannot be read or replayed. The message names the cause."""


class Tail(NamedTuple):
    """Less than a block, at the end of a prompt or a reply."""

    stop: int  # The token before which it ends.
    key: int


class TraceRequest(NamedTuple):
    """One request of a trace."""

    blocks: list[int]  # The keys of the whole blocks that it leaves in the cache.
    tokens: int  # The length of its prompt.
    reply: int  # The length of its reply.
    # Only a trace that UCM has recorded knows the next three.
    asked: range | None = None  # The tokens that the engine asked for, if not the whole prompt.
    tails: Sequence[Tail] = ()  # The tails that it leaves in the cache.
    passed: Sequence[Tail] = ()  # The tails of earlier requests that its prompt holds.
    session: int | None = None  # Only synthetic agents name their session.
    time: float | None = None  # When it came, in seconds. None stands for one request a second.

    @property
    def wanted(self) -> range:
        """The tokens that could hit."""
        return range(self.tokens) if self.asked is None else self.asked


class Trace(NamedTuple):
    """Requests in their order of arrival."""

    requests: Sequence[TraceRequest]
    block_tokens: int
    block_bytes: int = 0  # This is 0 if the trace does not tell.


def chain_keys(ids: Iterable[int], before: int = 0) -> list[int]:
    """Turn blocks' ids into keys that also depend on all earlier blocks, as their KV cache does.

    `before` is the key of the block before the first.
    """
    keys = accumulate(ids, lambda last, each: xxh3_64_intdigest(b"%d" % each, last), initial=before)
    return list(keys)[1:]
