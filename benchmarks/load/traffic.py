"""Questions about shared documents and turns of chats, as traces that `vllm bench serve` replays.

A trace names a prompt's tokens in pieces, and equal names stand for equal random tokens. So a
chat's history holds a reply of the right length, but not the words that the model gave.
"""

import random
from itertools import count, islice
from typing import Protocol, TypedDict

PIECE_TOKENS = 16
REPLY_TOKENS = 16
QUESTION_PIECES = (1, 6)  # A question has from 1 to 6 pieces.
TURN_PIECES = (3, 15)  # These hold the last reply and the next message of a chat.


class Request(TypedDict):
    """A line of a trace."""

    timestamp: float  # Seconds from the start.
    hash_ids: list[int]
    input_length: int
    output_length: int


class Traffic(Protocol):
    """The requests that all contestants get."""

    working_set: int  # The tokens of all prompts that are in use at one time.
    longest: int  # The most tokens that a request has, with its reply.

    def warm_up(self) -> list[Request]:
        """The requests that fill the caches."""

    def take(self, requests: int, rate: float) -> list[Request]:
        """The next requests, of which `rate` arrive in a second."""


class ChatsAndDocuments:
    """Half of the requests ask a new question about one of the documents. The others add a turn to
    one of the open chats. A chat that is as long as a document ends, and a new one begins."""

    def __init__(self, documents: int, chats: int, tokens: int) -> None:
        self._random = random.Random(0)
        self._names = count()
        self._pieces = tokens // PIECE_TOKENS
        self._documents = [self._new(self._pieces) for _ in range(documents)]
        # The chats are of all ages, so that the traffic is alike throughout.
        self._chats = [self._new(self._pieces * n // chats + 1) for n in range(chats)]
        self.working_set = PIECE_TOKENS * sum(map(len, self._documents + self._chats))
        self.longest = tokens + PIECE_TOKENS * TURN_PIECES[1] + REPLY_TOKENS

    def warm_up(self) -> list[Request]:
        """Each document and each chat so far, once."""
        prompts = [document + self._new(1) for document in self._documents] + self._chats
        self._random.shuffle(prompts)
        return [request_at(0.0, prompt, reply=1) for prompt in prompts]

    def take(self, requests: int, rate: float) -> list[Request]:
        """The next requests. They arrive at random, and exactly `rate` a second overall."""
        times = sorted(self._random.uniform(0, requests / rate) for _ in range(requests))
        kinds = [self._turn if number % 2 else self._question for number in range(requests)]
        self._random.shuffle(kinds)
        return [request_at(at, kind(), REPLY_TOKENS) for at, kind in zip(times, kinds, strict=True)]

    def _question(self) -> list[int]:
        document = self._random.choice(self._documents)
        return document + self._new(self._random.randint(*QUESTION_PIECES))

    def _turn(self) -> list[int]:
        number = self._random.randrange(len(self._chats))
        history = self._chats[number] if len(self._chats[number]) < self._pieces else []
        self._chats[number] = history + self._new(self._random.randint(*TURN_PIECES))
        return self._chats[number]

    def _new(self, pieces: int) -> list[int]:
        return list(islice(self._names, pieces))


def request_at(timestamp: float, prompt: list[int], reply: int) -> Request:
    """A request at so many seconds, whose prompt has these pieces."""
    length = len(prompt) * PIECE_TOKENS
    return Request(timestamp=timestamp, hash_ids=prompt, input_length=length, output_length=reply)
