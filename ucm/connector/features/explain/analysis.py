"""Asks the store what it remembers of one prompt, and has it remember the prompt for later ones.

Only digests leave the engine. A thread computes them, so that no step of the engine waits for that.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from typing import NamedTuple

from ucm.connector.features.explain import passages
from ucm.connector.features.explain.causes import SEEN, STRIDE, Evidence, Verdict, judge
from ucm.connector.features.explain.digests import Digests, Prompt, digest
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.store import messages
from ucm.store.calls import Call, Caller
from ucm.store.protocol import MAX_RECALLED, ChunkHistory, Recalled

PART_TOKENS = 4096  # Of a prompt, in one message.


class Miss(NamedTuple):
    prompt: Prompt
    num_tokens: int  # Of the prompt.
    hit_end: int
    lacking: Iterator[Span]  # The chunks that its lookup did not find, for the first part.


class _Part(NamedTuple):
    """One message, with what its keys and digests stand for."""

    call: Call[Recalled]
    lacking: list[Span]
    wanted: list[Span]
    ends: list[int]  # Of the prefixes that its first digests cover.
    passages: list[int]  # The positions of its other digests.


class MissAnalysis:
    """`send` while it has `unsent` parts. Once it is `done`, `conclude`."""

    def __init__(self, layout: ChunkLayout, miss: Miss, lane: Executor) -> None:
        self._layout, self._miss = layout, miss
        # Each part that is still to be sent: its first token, the one after its last, its digests.
        self._unsent: deque[tuple[int, int, Future[Digests]]] = deque()
        for_thread = miss.prompt._replace(chain=miss.prompt.chain.copy())
        end = miss.prompt.keyable + 1
        for start in range(miss.hit_end // STRIDE * STRIDE, end, PART_TOKENS):
            stop = min(start + PART_TOKENS, end)
            self._unsent.append((start, stop, lane.submit(digest, for_thread, start, stop)))
        self._parts: list[_Part] = []
        self._sampled: set[bytes] = set()  # What a prompt repeats of itself is no earlier text.

    @property
    def begun(self) -> bool:
        return bool(self._parts)

    @property
    def unsent(self) -> bool:
        return bool(self._unsent)

    @property
    def is_digested(self) -> bool:
        """Whether the thread has finished the next part. If not, `send` computes it by itself."""
        return self._unsent[0][2].done()

    @property
    def done(self) -> bool:
        return not self.unsent and all(part.call.done for part in reversed(self._parts))

    @property
    def relayed(self) -> bool:
        return any(part.call.relayed for part in self._parts)

    def send(self, connection: Caller) -> None:
        prompt, _, hit_end, not_found = self._miss
        chain, storable = prompt.chain, prompt.storable
        start, stop, digested = self._unsent.popleft()
        own = digested.result() if digested.done() else digest(prompt, start, stop)
        ends, digests, marks, sampled = own
        lacking = [span for span in not_found if span.stop > hit_end][:MAX_RECALLED]
        wanted = self._wanted(max(start - 1, hit_end), stop - 1)[:MAX_RECALLED]
        sampled = {each: at for each, at in sampled.items() if each not in self._sampled}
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
        if call.error:
            self._unsent.clear()

    def conclude(self) -> Verdict | None:
        """None if the store did not answer."""
        found = Evidence()
        for call, lacking, wanted, ends, positions in self._parts:
            if not call.result:
                return None
            histories, marks = call.result
            for number, (span, fate) in enumerate(zip(lacking + wanted, histories, strict=True)):
                if fate == ChunkHistory.LOST:
                    found.lost = max(found.lost, span.stop)
                # One that the lookup lacked and the store has now was still being computed.
                elif fate and (fate == ChunkHistory.UNSAVED or number < len(lacking)):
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
        reach = layout.reach(self._miss.num_tokens, self._miss.prompt.keyable)
        if after < reach <= until:
            return layout.spans(reach, after=after)
        return layout.spans(min(until, reach) // layout.chunk * layout.chunk, layout.full, after)
