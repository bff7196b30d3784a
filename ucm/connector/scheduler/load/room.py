"""How much room chunks take in the pool, and how a hit that is too large is cut into batches.

The *pool* is the store's host memory. A *stream* is a hit that is loaded in several batches.
"""

from collections.abc import Iterable

from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.store.chunk import slot_size

STREAM_BATCHES = 4  # This many batches of a stream fit into the room for leases.


def slot_bytes(layout: ChunkLayout, spans: Iterable[Span]) -> int:
    """Return the bytes that these chunks take in the pool."""
    return sum(slot_size(layout.length(span)) for span in spans)


def count_fitting(layout: ChunkLayout, spans: list[Span], room: int) -> int:
    """Return how many of the first chunks fit into `room` bytes."""
    if len(spans) * slot_size(layout.longest) <= room:
        return len(spans)
    for count, span in enumerate(spans):
        room -= slot_size(layout.length(span))
        if room < 0:
            return count
    return len(spans)


def first_batch(layout: ChunkLayout, spans: list[Span], room: int) -> list[Span]:
    """Return the first batch of a stream of these chunks, whose leases may take `room` bytes."""
    count = count_fitting(layout, spans, room // STREAM_BATCHES)
    return spans[: max(count, 1)]
