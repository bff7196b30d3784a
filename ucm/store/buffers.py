"""Memory outside the pool, for chunks that are stored with other bytes than their slots have.

Buffers are reused, because allocating one takes longer than filling it.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ucm import paging

MAX_SPARE = 128  # No more than this many buffers are kept, and no more than were in use at once.

_spare: deque[memoryview] = deque(maxlen=MAX_SPARE)
_per_thread = threading.local()


@contextmanager
def borrow(size: int) -> Iterator[memoryview]:
    """Lend `size` bytes in huge pages, which make `O_DIRECT` faster. Any thread may call this."""
    buffer = memoryview(b"")
    with suppress(IndexError):
        buffer = _spare.pop()
    if len(buffer) < size:
        buffer = paging.allocate(size + -size % paging.HUGE_PAGE)
    yield buffer[:size]
    # This is not in a `finally`, which the garbage collector would run for a loan that was
    # abandoned, after it has unmapped the buffer.
    _spare.append(buffer)


def for_thread(size: int) -> memoryview:
    """Return `size` bytes for one piece of a chunk. They are the same in each call of a thread."""
    if len(getattr(_per_thread, "piece", b"")) < size:
        _per_thread.piece = memoryview(bytearray(size))
    piece: memoryview = _per_thread.piece
    return piece[:size]
