"""Tells why tokens were absent, from what the store remembers of earlier prompts."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from ucm.metrics import Cause

STRIDE = 16  # A prompt has a digest of all its tokens up to each multiple of this.
# Unrelated prompts share a chat template's first tokens. So a prompt that diverges before this
# token counts as changed only if known text follows.
MIN_SHARED = 32
NEARBY = 256  # That known text is looked for in this many tokens after the divergence.

# The store keeps these *marks* for each digest, as bits.
SEEN = 1  # A prompt had this digest.
WENT_ON = 2  # A prompt went on from this digest's end to the next stride's end.
ENDED = 4  # A prompt ended before the next stride's end.


@dataclass
class Evidence:
    """What earlier requests had in common with this one. Positions are in tokens."""

    lost: int = 0  # The end of the furthest chunk that was stored once, and is gone.
    unsaved: int = 0  # The end of the furthest chunk that a request computed, and did not save.
    pending: int = 0  # The end of the furthest chunk that another request was still to save.
    shared: int = 0  # The last multiple of STRIDE up to which an earlier prompt was the same.
    marks: int = 0  # The marks of the digest that ends at `shared`.
    is_repeat: bool = False  # An earlier prompt was the same throughout.
    # For the position of each sampled passage, whether an earlier prompt had that passage.
    passages: dict[int, bool] = field(default_factory=dict)


class MissCauses(NamedTuple):
    """The result of a miss analysis."""

    tokens: dict[Cause, int]  # All tokens that missed, by cause, in their order within the prompt.
    first: Cause | None  # Why the hit went no further. It is None if no hit could have.
    diverged_at: int | None = None  # Where the prompt begins to differ from an earlier one.
    repeated_tokens: int = 0  # About this many tokens after the divergence had been sent before.


def find_causes(evidence: Evidence, hit_end: int, num_tokens: int) -> MissCauses:
    """Give a cause to each token from `hit_end` on, in a prompt of `num_tokens`."""
    end = num_tokens - 1  # The last token is computed in any case.
    # A chunk's key tells only of whole chunks. The prompt that had them may have gone on to here.
    known = 0
    if evidence.is_repeat:
        known = end
    elif evidence.marks & ENDED:
        known = evidence.shared
    chunk_ends = {
        Cause.EVICTED: evidence.lost,
        Cause.NOT_SAVED: evidence.unsaved,
        Cause.IN_PROGRESS: evidence.pending,
    }

    tokens: dict[Cause, int] = {}
    explained = hit_end  # Each token before this one has its cause.
    furthest = max(chunk_ends.values())
    for cause, stop in chunk_ends.items():
        if stop > explained:
            if stop == furthest:
                stop = max(stop, known)
            stop = min(stop, end)
            tokens[cause] = stop - explained
            explained = stop
    if explained < end and _diverges(evidence, explained, num_tokens):
        tokens[Cause.CHANGED_PREFIX] = end - explained
        repeated = _repeated_tokens(evidence, end)
        return MissCauses(tokens, next(iter(tokens)), evidence.shared, repeated)

    first = next(iter(tokens), None)
    seen = end if evidence.is_repeat else min(evidence.shared, end)
    is_partial = explained < seen  # An earlier prompt had these tokens, and no chunk is lacking.
    if is_partial:
        tokens[Cause.PARTIAL_CHUNK] = seen - explained
        explained = seen
    if explained < end:
        tokens[Cause.NEW] = end - explained
    if not first and not evidence.is_repeat:
        is_start_of_another = is_partial and end - seen < STRIDE and evidence.marks & WENT_ON
        first = Cause.PARTIAL_CHUNK if is_start_of_another else Cause.NEW
    return MissCauses(tokens, first)


def _diverges(evidence: Evidence, start: int, num_tokens: int) -> bool:
    """Whether the prompt diverges from an earlier one, at the token `start` or later."""
    shared = evidence.shared
    if not start <= shared <= num_tokens - STRIDE or (shared and not evidence.marks & WENT_ON):
        return False
    # If an earlier prompt ended here, this one may be that chat's next turn.
    if shared >= MIN_SHARED and not evidence.marks & ENDED:
        return True
    return any(seen and shared <= at < shared + NEARBY for at, seen in evidence.passages.items())


def _repeated_tokens(evidence: Evidence, end: int) -> int:
    """Estimate the known tokens after the divergence. A passage stands for all up to the next."""
    positions = sorted(at for at in evidence.passages if at >= evidence.shared)
    return sum(stop - at for at, stop in pairwise([*positions, end]) if evidence.passages[at])
