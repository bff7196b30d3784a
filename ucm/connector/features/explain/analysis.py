"""Asks the store what it remembers of one prompt, and has it remember the prompt for later ones.

Only digests leave the engine. A thread computes them, so that no step of the engine waits for that.
A long prompt goes in several batches, each with a message of its own.
"""

from collections import deque
from collections.abc import Mapping
from concurrent.futures import Executor, Future
from typing import NamedTuple

from ucm.connector.features.explain import passages
from ucm.connector.features.explain.causes import SEEN, STRIDE, Evidence, MissCauses, find_causes
from ucm.connector.features.explain.digests import Digests, PromptTokens, digest
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.store import messages
from ucm.store.calls import Call, Caller
from ucm.store.protocol import MAX_RECALLED, ChunkHistory, Recalled, Tier

BATCH_TOKENS = 4096  # One message covers this many tokens of a prompt.


class Miss(NamedTuple):
    """A prompt whose hit ended early."""

    prompt: PromptTokens
    num_tokens: int  # The length of the prompt.
    hit_end: int
    looked_up: Mapping[Span, Tier]  # The chunks that its lookup asked about, and where each was.


class _UnsentBatch(NamedTuple):
    """The tokens from `start` to before `stop`, whose digests the thread is to compute."""

    start: int
    stop: int
    digests: Future[Digests]


class _SentBatch(NamedTuple):
    """One message, with what its keys and digests stand for."""

    call: Call[Recalled]
    lacking: list[Span]  # The lookup did not find these chunks.
    wanted: list[Span]  # A repeat of the prompt would need these chunks.
    ends: list[int]  # The ends of the prefixes that the first digests cover.
    passages: list[int]  # The positions of the passages that the last digests cover.


class MissAnalysis:
    """Call `send` while it has `unsent` batches. Once it is `done`, call `conclude`."""

    def __init__(self, layout: ChunkLayout, miss: Miss, executor: Executor) -> None:
        self._layout = layout
        self._miss = miss
        self._unsent: deque[_UnsentBatch] = deque()
        self._sent: list[_SentBatch] = []
        # The passages that have been sent. What a prompt repeats of itself is no earlier text.
        self._sampled: set[bytes] = set()
        for_thread = miss.prompt._replace(chain=miss.prompt.chain.copy())
        end = miss.prompt.keyable + 1
        for start in range(miss.hit_end // STRIDE * STRIDE, end, BATCH_TOKENS):
            stop = min(start + BATCH_TOKENS, end)
            digests = executor.submit(digest, for_thread, start, stop)
            self._unsent.append(_UnsentBatch(start, stop, digests))

    @property
    def begun(self) -> bool:
        return bool(self._sent)

    @property
    def unsent(self) -> bool:
        return bool(self._unsent)

    @property
    def is_digested(self) -> bool:
        """Whether the thread has finished the next batch. If not, `send` computes it by itself."""
        return self._unsent[0].digests.done()

    @property
    def done(self) -> bool:
        return not self.unsent and all(batch.call.done for batch in reversed(self._sent))

    @property
    def relayed(self) -> bool:
        """Whether the answers come from another host, and so only with a later step."""
        return any(batch.call.relayed for batch in self._sent)

    def send(self, connection: Caller) -> None:
        """Send the next batch."""
        prompt, _, hit_end, looked_up = self._miss
        chain = prompt.chain
        storable = prompt.storable
        batch = self._unsent.popleft()
        ends, digests, marks, sampled = self._take_digests(batch)
        sampled = {each: at for each, at in sampled.items() if each not in self._sampled}
        self._sampled.update(sampled)
        digests += sampled
        marks += [SEEN if at + passages.PASSAGE <= storable else 0 for at in sampled.values()]

        lacking = []
        if not self._sent:  # The first batch asks about all chunks that the lookup did not find.
            lacking = [span for span, tier in looked_up.items() if not tier and span.stop > hit_end]
            lacking = lacking[:MAX_RECALLED]
        wanted = self._wanted(max(batch.start - 1, hit_end), batch.stop - 1)[:MAX_RECALLED]
        # The client has forbidden to store the `private` chunks, so they are only looked up.
        private = [span for span in wanted if span.stop > storable][: MAX_RECALLED - len(lacking)]
        wanted = [span for span in wanted if span.stop <= storable]
        to_look_up = list(map(chain.key, lacking + private))
        to_remember = list(map(chain.key, wanted))

        recall = messages.Recall(to_look_up, to_remember, b"".join(digests), bytes(marks))
        call = connection.ask(recall)
        self._sent.append(_SentBatch(call, lacking, private + wanted, ends, list(sampled.values())))
        if call.error:
            self.cancel()

    def cancel(self) -> None:
        """Send no more, and spare the thread the digests that it has not begun."""
        while self._unsent:
            self._unsent.pop().digests.cancel()

    def conclude(self) -> MissCauses | None:
        """Return the causes of the miss, or None if the store did not answer."""
        evidence = Evidence()
        for batch in self._sent:
            if not batch.call.result:
                return None
            _add_histories(evidence, batch, batch.call.result.histories)
            _add_marks(evidence, batch, batch.call.result.marks)
        return find_causes(evidence, self._miss.hit_end, self._miss.num_tokens)

    def _take_digests(self, batch: _UnsentBatch) -> Digests:
        if batch.digests.done():
            return batch.digests.result()
        batch.digests.cancel()  # The thread is late, and must not do this work a second time.
        return digest(self._miss.prompt, batch.start, batch.stop)

    def _wanted(self, after: int, until: int) -> list[Span]:
        """Return the chunks that a repeat of the prompt would need, and that end in this range."""
        layout = self._layout
        reach = layout.reach(self._miss.num_tokens, self._miss.prompt.keyable)
        if after < reach <= until:
            return layout.spans(reach, after=after)
        return layout.spans(min(until, reach) // layout.chunk * layout.chunk, layout.full, after)


def _add_histories(evidence: Evidence, batch: _SentBatch, histories: bytes) -> None:
    spans = batch.lacking + batch.wanted
    for number, (span, history) in enumerate(zip(spans, histories, strict=True)):
        # A chunk that the lookup lacked, and that the store has now, was still being computed.
        came_late = history == ChunkHistory.THERE and number < len(batch.lacking)
        if history == ChunkHistory.LOST:
            evidence.lost = max(evidence.lost, span.stop)
        elif history == ChunkHistory.UNSAVED:
            evidence.unsaved = max(evidence.unsaved, span.stop)
        elif history == ChunkHistory.PENDING or came_late:
            evidence.pending = max(evidence.pending, span.stop)


def _add_marks(evidence: Evidence, batch: _SentBatch, marks: bytes) -> None:
    """The marks are those of the prefixes, then perhaps of the whole prompt, then of passages."""
    for end, mark in zip(batch.ends, marks, strict=False):
        if mark:
            evidence.shared = end
            evidence.marks = mark
    first_passage = len(marks) - len(batch.passages)
    evidence.is_repeat = any(marks[len(batch.ends) : first_passage])
    evidence.passages.update(zip(batch.passages, map(bool, marks[first_passage:]), strict=True))
