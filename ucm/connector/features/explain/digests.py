"""The digests by which a store recognizes a prompt, or a part of it, without seeing its tokens.

All of them depend on the keys' root and the request's salt, so nothing that is learned concerns
another salt's prompts.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ucm.connector.features.explain import passages
from ucm.connector.features.explain.causes import ENDED, SEEN, STRIDE, WENT_ON
from ucm.connector.keys.hashing import Chain
from ucm.store.features.history.table import DIGEST_BYTES


class Prompt(NamedTuple):
    chain: Chain
    tokens: Sequence[int]
    keyable: int  # So many of its tokens have keys.
    storable: int  # The store may remember so many. The others it only looks up.


class Digests(NamedTuple):
    ends: list[int]  # Of the prefixes that the first of `prefixes` cover.
    prefixes: list[bytes]  # In a prompt's last part, one for the whole prompt follows those.
    marks: list[int]  # What the store is to remember of each of `prefixes`. 0 is nothing.
    passages: dict[bytes, int]  # Each sampled passage's digest and position.


def digest(prompt: Prompt, start: int, stop: int) -> Digests:
    """For the prefixes that end from `start` up to before `stop`, and the passages that begin
    there. Only one thread at a time may use the prompt's chain."""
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
