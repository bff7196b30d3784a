"""Digests that recognize a passage wherever it stands, as after a timestamp of another length."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

PASSAGE = 16  # A passage has this many tokens.
SPARSEST = 1 / 32  # This fraction of passages is sampled, and more near a prompt's start.


def sample(tokens: Sequence[int], start: int, seed: bytes) -> dict[bytes, int]:
    """Sample the passages within `tokens`, which begin at `start`. Return positions by digest.

    A passage's digest decides whether it is sampled, so two prompts with a common text sample the
    same passages from it. `seed` keys the digests.
    """
    if len(tokens) < PASSAGE:
        return {}
    before, after = np.frombuffer(seed, np.uint64, 2)
    ids = np.array(tokens, np.uint64)
    # A passage is the sum of its pairs of neighbours, so one running sum gives them all.
    sums = np.zeros(len(ids), np.uint64)
    np.cumsum(_mix((ids[:-1] << np.uint64(32) | ids[1:]) ^ before), out=sums[1:])
    totals = sums[PASSAGE - 1 :] - sums[: 1 - PASSAGE]
    fractions = np.maximum(PASSAGE / (np.arange(len(totals)) + (start + PASSAGE)), SPARSEST)
    chosen = np.flatnonzero(totals < fractions * 2.0**64)
    digests = _mix(totals[chosen] ^ after).view("V8").tolist()
    return dict(zip(digests, (chosen + start).tolist(), strict=True))


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Mix the values in place, so that each bit of one depends on all its other bits."""
    for _ in range(2):
        values ^= values >> np.uint64(32)
        values *= np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> np.uint64(32)
    return values
