"""Asks the store what it remembers of one prompt, and has it remember the prompt for later ones.

Only digests leave the engine. All of them depend on the keys' root and the request's salt, so
nothing that is learned concerns another salt's prompts.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ucm.connector.keys.hashing import Chain
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.scheduler.misses import passages
from ucm.connector.scheduler.misses.causes import (
    ENDED,
    SEEN,
    STRIDE,
    WENT_ON,
    Evidence,
    Verdict,
    judge,
)
from ucm.store import messages
from ucm.store.calls import Call, Caller
from ucm.store.history.table import DIGEST_BYTES
from ucm.store.protocol import MAX_RECALLED, Fate, Recalled

PART_TOKENS = 4096  # Of a prompt, in one message.


class Miss(NamedTuple):
    chain: Chain
    tokens: Sequence[int]
    num_tokens: int  # Of the prompt.
    keyable: int  # Those of them that have keys.
    storable: int  # Those of them that the store may remember. The others it only looks up.
    hit_end: int
    lacking: Iterator[Span]  # The chunks that its lookup did not find, for the first part.


class _Part(NamedTuple):
    """One message, with what its keys and digests stand for."""

    call: Call[Recalled]
    lacking: list[Span]
    wanted: list[Span]
    ends: list[int]  # Of the prefixes that its first digests cover.
    passages: list[int]  # The positions of its other digests.


class Inquiry:
    """`send` while it has `unsent` parts. Once it is `done`, `conclude`."""

    def __init__(self, layout: ChunkLayout, miss: Miss) -> None:
        self._layout, self._miss = layout, miss
        self._next = miss.hit_end // STRIDE * STRIDE  # The first token of the next part.
        self._parts: list[_Part] = []
        self._sampled: set[bytes] = set()  # What a prompt repeats of itself is no earlier text.

    @property
    def begun(self) -> bool:
        return bool(self._parts)

    @property
    def unsent(self) -> bool:
        return self._next <= self._miss.keyable

    @property
    def done(self) -> bool:
        return not self.unsent and all(part.call.done for part in reversed(self._parts))

    @property
    def relayed(self) -> bool:
        return any(part.call.relayed for part in self._parts)

    def send(self, connection: Caller) -> None:
        chain, tokens, _, end, storable, hit_end, not_found = self._miss
        start, stop = self._next, min(self._next + PART_TOKENS, end + 1)
        lacking = [span for span in not_found if span.stop > hit_end][:MAX_RECALLED]
        wanted = self._wanted(max(start - 1, hit_end), stop - 1)[:MAX_RECALLED]
        ends = list(range(start or STRIDE, stop, STRIDE))
        marks = [_mark(at, storable) for at in ends]
        digests = [link[:DIGEST_BYTES] for link in chain.links(ends)]
        if stop > end:  # The whole prompt has a digest of its own, from the link's other end.
            digests += [link[-DIGEST_BYTES:] for link in chain.links([end])]
            marks.append(SEEN if end <= storable else 0)
        text = tokens[start : min(stop + passages.PASSAGE - 1, end)]
        sampled = passages.sample(text, start, chain.seed)
        sampled = {digest: at for digest, at in sampled.items() if digest not in self._sampled}
        self._sampled.update(sampled)
        digests += sampled
        marks += [SEEN if at + passages.PASSAGE <= storable else 0 for at in sampled.values()]
        private = [span for span in wanted if span.stop > storable]
        wanted = [span for span in wanted if span.stop <= storable]
        looked_up = list(map(chain.key, (lacking + private)[:MAX_RECALLED]))
        private = private[: len(looked_up) - len(lacking)]
        remembered = list(map(chain.key, wanted))
        call = connection.ask(
            messages.Recall(looked_up, remembered, b"".join(digests), bytes(marks))
        )
        self._parts.append(_Part(call, lacking, private + wanted, ends, list(sampled.values())))
        self._next = end + 1 if call.error else stop

    def conclude(self) -> Verdict | None:
        """None if the store did not answer."""
        found = Evidence()
        for call, lacking, wanted, ends, positions in self._parts:
            if not call.result:
                return None
            fates, marks = call.result
            for number, (span, fate) in enumerate(zip(lacking + wanted, fates, strict=True)):
                if fate == Fate.LOST:
                    found.lost = max(found.lost, span.stop)
                # One that the lookup lacked and the store has now was still being computed.
                elif fate and (fate == Fate.UNSAVED or number < len(lacking)):
                    found.unsaved = max(found.unsaved, span.stop)
            for end, mark in zip(ends, marks, strict=False):
                if mark:
                    found.shared, found.marks = end, mark
            others = len(marks) - len(positions)
            found.is_repeat = any(marks[len(ends) : others])
            found.passages.update(zip(positions, map(bool, marks[others:]), strict=True))
        return judge(found, self._miss.hit_end, self._miss.num_tokens)

    def _wanted(self, after: int, until: int) -> list[Span]:
        """The chunks that a repeat of the prompt would need, and that end between the two."""
        layout = self._layout
        reach = layout.reach(self._miss.num_tokens, self._miss.keyable)
        if after < reach <= until:
            return layout.spans(reach, after=after)
        return layout.spans(min(until, reach) // layout.chunk * layout.chunk, layout.full, after)


def _mark(end: int, storable: int) -> int:
    """What the store is to remember of the prefix that ends there. 0 is nothing."""
    if end > storable:
        return 0
    return SEEN | (WENT_ON if end + STRIDE <= storable else ENDED)
