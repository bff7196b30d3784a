"""Seeded, synthetic traffic. Its shapes are assumptions, and were fitted to no real service."""

import heapq
from collections.abc import Callable, Iterator
from itertools import accumulate, count, islice
from random import Random

from ucm.simulation.requests import Trace, TraceRequest

BLOCK_TOKENS = 256
REQUESTS = 10_000

# The requests of one user or agent, each with the seconds until the next.
Conversation = Iterator[tuple[TraceRequest, float]]


class GrowingPrompt:
    """The prompt of a conversation, to which each message and each reply adds tokens."""

    def __init__(self, ids: Iterator[int], blocks: list[int], tokens: int = 0) -> None:
        self._ids = ids
        self.blocks = list(blocks)
        self.tokens = tokens or len(blocks) * BLOCK_TOKENS

    def add(self, tokens: float) -> None:
        self.tokens += int(tokens) + 1
        self.blocks += islice(self._ids, self.tokens // BLOCK_TOKENS - len(self.blocks))

    def ask(self, reply: float, session: int | None = None) -> TraceRequest:
        request = TraceRequest(list(self.blocks), self.tokens, int(reply) + 1, session=session)
        self.add(reply)
        return request


class SyntheticTraffic:
    """Each kind of traffic is an endless series of conversations."""

    def __init__(self, seed: int) -> None:
        self._random = Random(seed)
        self._ids = count()

    def agents(self) -> Iterator[Conversation]:
        """An agent calls tools, most of which answer in seconds. Between tasks it waits for its
        user, for minutes. When its context is full, it starts again from a summary."""
        chance = self._random.random
        about = self._about
        systems = self._texts(8, 4000)

        def session(system: list[int], name: int) -> Conversation:
            prompt = GrowingPrompt(self._ids, system)
            while True:
                prompt.add(about(600))
                while chance() < 0.88:
                    yield prompt.ask(about(90, 0.7), name), about(60 if chance() < 0.15 else 4)
                    prompt.add(min(about(500, 1.3), 20_000))
                    if prompt.tokens > 60_000:
                        prompt = GrowingPrompt(self._ids, system)
                        prompt.add(about(3000, 0.4))
                yield prompt.ask(about(400, 0.7), name), about(240)
                if chance() < 0.5:
                    return

        return map(session, systems, count())

    def chats(self) -> Iterator[Conversation]:
        """Most users leave early, and one who has stayed tends to stay. Some send a file, and some
        have their last message answered again."""
        chance = self._random.random
        about = self._about
        systems = self._texts(20, 500)

        def session(system: list[int]) -> Conversation:
            prompt = GrowingPrompt(self._ids, system)
            prompt.add(min(about(6000), 60_000) if chance() < 0.4 else about(200))
            for turn in count():
                again = GrowingPrompt(self._ids, prompt.blocks, prompt.tokens)
                yield prompt.ask(about(300)), about(120)
                if chance() > min(0.35 + 0.15 * turn, 0.85):
                    return
                prompt = again if chance() < 0.08 else prompt
                prompt.add(about(100))

        return map(session, systems)

    def documents(self) -> Iterator[Conversation]:
        """Each request asks about one document. A few are popular, and a fifth of the requests
        bring one that is never seen again."""

        def session(document: list[int]) -> Conversation:
            prompt = GrowingPrompt(self._ids, document if self._random.random() < 0.8 else [])
            prompt.add(self._about(150 if prompt.blocks else 4000))
            yield prompt.ask(self._about(200)), 0.0

        return map(session, self._texts(3000, 4000))

    def interleave(self, sessions: Iterator[Conversation]) -> Iterator[TraceRequest]:
        """A session begins each second, on average."""
        due: list[tuple[float, int, Conversation]] = []
        now = 0.0
        for number, session in enumerate(sessions):
            now += self._random.expovariate(1)
            heapq.heappush(due, (now, number, session))
            while due and due[0][0] <= now:
                time, own, session = heapq.heappop(due)
                for request, pause in islice(session, 1):
                    yield request._replace(time=time)
                    heapq.heappush(due, (time + pause, own, session))

    def _about(self, median: float, spread: float = 1.0) -> float:
        return median * self._random.lognormvariate(0, spread)

    def _texts(self, number: int, tokens: int) -> Iterator[list[int]]:
        """Draws from so many texts for ever, by Zipf's law."""
        lengths = [int(self._about(tokens, 0.7)) // BLOCK_TOKENS + 1 for _ in range(number)]
        texts = [list(islice(self._ids, length)) for length in lengths]
        weights = list(accumulate(1 / rank for rank in range(1, number + 1)))
        while True:
            yield self._random.choices(texts, cum_weights=weights)[0]


KINDS: dict[str, Callable[[SyntheticTraffic], Iterator[Conversation]]] = {
    "agents": SyntheticTraffic.agents,
    "chats": SyntheticTraffic.chats,
    "documents": SyntheticTraffic.documents,
}


def generate(kind: str, seed: int = 0, requests: int = REQUESTS) -> Trace:
    traffic = SyntheticTraffic(seed)
    return Trace(list(islice(traffic.interleave(KINDS[kind](traffic)), requests)), BLOCK_TOKENS)
