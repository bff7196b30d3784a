"""The digests by which a store recognizes a prompt, or a piece of it, without seeing its tokens.

All of them depend on the keys' root and the request's salt, so nothing that is learned concerns
another salt's prompts.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ucm.connector.features.explain import passages
from ucm.connector.features.explain.causes import ENDED, SEEN, STRIDE, WENT_ON
from ucm.connector.keys.hashing import Chain
from ucm.store.features.history.table import DIGEST_BYTES


class PromptTokens(NamedTuple):
    """A prompt, and how much of it the store may learn of."""

    chain: Chain
    tokens: Sequence[int]
    keyable: int  # This many of the tokens have keys.
    storable: int  # The store may remember this many tokens. It only looks the others up.


class Digests(NamedTuple):
    """The digests of one batch of a prompt."""

    ends: list[int]  # The token at which each prefix ends.
    prefixes: list[bytes]  # One for each end. The last batch adds one for the whole prompt.
    marks: list[int]  # What the store is to remember of each of `prefixes`. 0 is nothing.
    passages: dict[bytes, int]  # Each sampled passage's digest and position.


def digest(prompt: PromptTokens, start: int, stop: int) -> Digests:
    """Digest the prefixes that end, and the passages that begin, from `start` to before `stop`.

    Only one thread at a time may use the prompt's chain.
    """
    chain, tokens, keyable, storable = prompt
    ends = list(range(start or STRIDE, stop, STRIDE))
    marks = [_mark(end, storable) for end in ends]
    prefixes = [link[:DIGEST_BYTES] for link in chain.links(ends)]
    if stop > keyable:  # The whole prompt's digest is taken from the link's other end.
        prefixes += [link[-DIGEST_BYTES:] for link in chain.links([keyable])]
        marks.append(SEEN if keyable <= storable else 0)
    text = tokens[start : min(stop + passages.PASSAGE - 1, keyable)]
    return Digests(ends, prefixes, marks, passages.sample(text, start, chain.seed))


def _mark(end: int, storable: int) -> int:
    if end > storable:
        return 0
    return SEEN | (WENT_ON if end + STRIDE <= storable else ENDED)
