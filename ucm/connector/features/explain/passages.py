"""Digests that recognize a passage wherever it stands, as after a timestamp of another length."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

PASSAGE = 16  # Tokens.
SPARSEST = 1 / 32  # The share of passages that is sampled. Near a prompt's start it is larger.


def sample(tokens: Sequence[int], start: int, seed: bytes) -> dict[bytes, int]:
    """Some of the passages within `tokens`, which begin at `start`: each one's digest and position.
    The digest decides which, so two prompts that share a text choose the same ones from it."""
    if len(tokens) < PASSAGE:
        return {}
    before, after = np.frombuffer(seed, np.uint64, 2)
    ids = np.array(tokens, np.uint64)
    # A passage is the sum of its pairs of neighbours, so one running sum gives them all.
    sums = np.zeros(len(ids), np.uint64)
    np.cumsum(_mix((ids[:-1] << np.uint64(32) | ids[1:]) ^ before), out=sums[1:])
    totals = sums[PASSAGE - 1 :] - sums[: 1 - PASSAGE]
    shares = np.maximum(PASSAGE / (np.arange(len(totals)) + (start + PASSAGE)), SPARSEST)
    chosen = np.flatnonzero(totals < shares * 2.0**64)
    digests = _mix(totals[chosen] ^ after).view("V8").tolist()
    return dict(zip(digests, (chosen + start).tolist(), strict=True))


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Each bit of a value comes to depend on all the others."""
    for _ in range(2):
        values ^= values >> np.uint64(32)
        values *= np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> np.uint64(32)
    return values
