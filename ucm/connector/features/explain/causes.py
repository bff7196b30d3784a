"""Tells why tokens were absent, from what the store remembers of earlier prompts."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from ucm.metrics import Cause

STRIDE = 16  # A prompt has a digest of all its tokens up to each multiple of this.
# Unrelated prompts share a chat template's first tokens. To part before this is a change only if
# known text follows.
MIN_SHARED = 32
NEARBY = 256  # Tokens after a divergence in which that text is looked for.

# The marks of a digest.
SEEN = 1
WENT_ON = 2  # A prompt went on from here to the next stride's end.
ENDED = 4  # A prompt ended before that.


@dataclass
class Evidence:
    """What earlier requests had in common with one. Positions are in tokens."""

    lost: int = 0  # The end of its furthest chunk that was stored, and is gone.
    unsaved: int = 0  # And of the furthest that a request computed, and did not save.
    shared: int = 0  # The last multiple of STRIDE up to which a prompt was the same.
    marks: int = 0  # Of the digest there.
    is_repeat: bool = False  # An earlier prompt was the same throughout.
    passages: dict[int, bool] = field(default_factory=dict)  # Whether each sampled one was seen.


class Verdict(NamedTuple):
    tokens: dict[Cause, int]  # All that missed, in their order within the prompt.
    cause: Cause | None  # Why the hit went no further. None if no hit could have.
    diverged_at: int | None = None
    repeated_tokens: int = 0  # About how many after the divergence had been sent before.


def judge(evidence: Evidence, hit_end: int, num_tokens: int) -> Verdict:
    """For a prompt of `num_tokens`, whose last token is computed in any case."""
    end, at, tokens = num_tokens - 1, hit_end, {}
    # A chunk's key tells only of whole chunks. The prompt that had them may have gone further.
    known = end if evidence.is_repeat else evidence.shared if evidence.marks & ENDED else 0
    unsaved = evidence.unsaved
    if evidence.is_repeat and not (hit_end or evidence.lost):
        unsaved = end  # It is too short for any chunk.
    furthest = max(evidence.lost, unsaved)
    for cause, stop in ((Cause.EVICTED, evidence.lost), (Cause.NOT_SAVED, unsaved)):
        if stop > at:
            stop = min(max(stop, known) if stop == furthest else stop, end)
            tokens[cause], at = stop - at, stop
    if at < end and _parts(evidence, at, num_tokens):
        tokens[Cause.CHANGED_PREFIX] = end - at
        return Verdict(tokens, next(iter(tokens)), evidence.shared, _repeated(evidence, end))
    first = next(iter(tokens), None if evidence.is_repeat else Cause.NEW)
    return Verdict(tokens | ({Cause.NEW: end - at} if at < end else {}), first)


def _parts(evidence: Evidence, at: int, num_tokens: int) -> bool:
    """Whether the prompt parts from an earlier one, at token `at` or later."""
    shared, marks = evidence.shared, evidence.marks
    if not at <= shared <= num_tokens - STRIDE or (shared and not marks & WENT_ON):
        return False
    if shared >= MIN_SHARED and not marks & ENDED:  # With ENDED, it may be a chat's next turn.
        return True
    return any(seen and shared <= p < shared + NEARBY for p, seen in evidence.passages.items())


def _repeated(evidence: Evidence, end: int) -> int:
    """Each sampled passage stands for the tokens up to the next one."""
    positions = sorted(p for p in evidence.passages if p >= evidence.shared)
    return sum(b - a for a, b in pairwise([*positions, end]) if evidence.passages[a])
