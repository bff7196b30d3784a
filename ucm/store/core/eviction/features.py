"""What the policy knows about a run of chunks, as features for the reuse model."""

from enum import IntEnum
from typing import NamedTuple

from ucm.store.core.eviction.reuse import AT_ALL_AGES, Feature, age_in_bins, around, in_bands

# The evidence with which weights start. A low one lets a weight learn fast, and also from noise.
COMMON_PRIOR = 2.0
KIND_PRIOR = 4.0
LEVEL_PRIOR = 30.0
BAND_PRIOR = 15.0
TIMING_PRIOR = 15.0

# A next turn is guessed to come when the reply has been generated, and a few seconds have passed.
# The model learns how far off that guess is.
REPLY_TOKENS_PER_SECOND = 50
TURNAROUND_SECONDS = 4


class RunKind(IntEnum):
    """The kinds of run behave so differently that each has weights of its own."""

    NEW = 0  # No earlier request is known to have had these chunks, or the turn before them.
    CONVERSATION = 1  # The request is a further turn, or a repeat, of an earlier one.
    SHARED_PREFIX = 2  # Requests go on from here in different ways, as from a system prompt.


# What is added to the logarithm of each kind's hazard, until the model has learned better.
INITIAL_BONUS = {RunKind.NEW: 0.0, RunKind.CONVERSATION: 0.5, RunKind.SHARED_PREFIX: 2.0}


class Branch(IntEnum):
    """Whether a later request has used the start of a run, and then gone another way."""

    NONE = 0
    EARLY = 1  # It left within the first quarter, so it was probably another conversation.
    MIDWAY = 2
    LATE = 3  # It left in the last quarter, so the conversation has probably dropped the rest.
    ONLY_ENDS = 4  # It used all whole chunks, and left only tails, windows and states.


class Past(NamedTuple):
    """How some chunks have been used so far. Gaps are ages in bins, as `age_in_bins` gives them."""

    returns: int = 0  # How often they have been used again.
    mean_gap: float = 0.0
    last_gap: float = 0.0


class RequestShape(NamedTuple):
    """The request that used a run last."""

    chunks: int
    new_chunks: int
    reply_tokens: int
    turn: int  # Which of its session's requests it is, from 1. It is 0 without a session.


COMMON = [
    Feature(("common", 0, 0), AT_ALL_AGES, COMMON_PRIOR),
    Feature(("common by age", 0, 0), in_bands(False), COMMON_PRIOR),
]


def describe_kind(kind: RunKind) -> list[Feature]:
    """The features that all runs of a kind have."""
    return [
        *COMMON,
        Feature(("kind", kind, 0), AT_ALL_AGES, KIND_PRIOR, INITIAL_BONUS[kind]),
        Feature(("kind by age", kind, 0), in_bands(True), KIND_PRIOR),
    ]


def describe(kind: RunKind, past: Past, request: RequestShape, chunks: int) -> list[Feature]:
    """The features of a run of so many chunks, except for its branch."""
    returns = min(past.returns, 4) + sum(past.returns >= step for step in (6, 10, 30))
    features = [
        *describe_kind(kind),
        # Sizes are told apart by doublings, and the reply's, being squared, by half doublings.
        *_fact("returns", kind, returns, shifted=False),
        *_fact("new chunks", kind, min(request.new_chunks.bit_length(), 8), shifted=False),
        *_fact("request chunks", kind, request.chunks.bit_length(), shifted=True),
        *_fact("reply", _pooled(kind), (request.reply_tokens**2).bit_length(), shifted=True),
        *_fact("run chunks", _pooled(kind), chunks.bit_length(), shifted=True),
    ]
    if kind is RunKind.NEW:
        shared = request.chunks - request.new_chunks
        features += _fact("shared chunks", kind, shared.bit_length(), shifted=False)
        if request.turn:
            features += _fact("turn", kind, min(request.turn.bit_length(), 3), shifted=False)
    reply_seconds = request.reply_tokens / REPLY_TOKENS_PER_SECOND + TURNAROUND_SECONDS
    features.append(_timing("after the reply", kind, 0, age_in_bins(reply_seconds)))
    features.append(_timing("after the mean gap", kind, past.returns > 2, past.mean_gap))
    features.append(_timing("after the last gap", kind, 0, past.last_gap))
    return features


def describe_branch(kind: RunKind, branch: Branch) -> list[Feature]:
    """The features of what a later request has left of a run."""
    return _fact("branch", _pooled(kind), branch, shifted=True)


def _pooled(kind: RunKind) -> RunKind:
    """For a fact that means the same in a first turn as in later ones, so that both teach it."""
    return kind if kind is RunKind.SHARED_PREFIX else RunKind.NEW


def _fact(name: str, kind: RunKind, value: int, shifted: bool) -> list[Feature]:
    """A fact has one weight for all ages, and one for each band of ages; see `in_bands`."""
    return [
        Feature((name, kind, value), AT_ALL_AGES, LEVEL_PRIOR),
        Feature((f"{name} by age", kind, value), in_bands(shifted), BAND_PRIOR),
    ]


def _timing(name: str, kind: RunKind, value: int, expected_age: float) -> Feature:
    return Feature((name, kind, int(value)), around(int(expected_age)), TIMING_PRIOR)
