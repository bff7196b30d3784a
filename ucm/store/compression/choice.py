"""Decides whether a tier's chunks are compressed, which is what the setting `compression` says.

With `auto`, they are if that saves the tier more time than it takes one core, both in writing and
in reading. So no hit or save gets slower, even if the work of the core and the tier never overlap.
"""

import statistics
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from ucm import runtime
from ucm.store import buffers
from ucm.store.chunk import HEADER_BYTES
from ucm.store.compression import pieces

# The time of a smaller transfer is mostly latency, which fewer bytes would not shorten. So `auto`
# leaves such a chunk as it is.
MIN_BYTES = 1 << 20
MIN_MEASURED_BYTES = MIN_BYTES // 2  # The smallest chunks are still measured once they have shrunk.
MIN_SAMPLES = 8  # A tier's rate is unknown until this many transfers have been measured.
MAX_SAMPLES = 32  # It is the median of the latest ones.
TRIAL_SECONDS = 10.0  # A piece of a chunk is compressed for a trial this often.
MAX_TRIALS = 5
# A tier that nobody has read for this long is measured by reading back a chunk that it was given.
READ_BACK_SECONDS = 600.0


@dataclass
class Transfer:
    """A transfer that is being timed. Whoever makes it may correct its size."""

    size: int


class TransferMeter:
    """Measures a tier's rate in one direction, without the time of the codec. Threads share it.

    Transfers that run together share the tier, so each counts only its share of that time.
    """

    def __init__(self) -> None:
        self.measured_at = 0.0  # When the last transfer that was measured ended.
        self._rates: deque[float] = deque(maxlen=MAX_SAMPLES)
        self._lock = threading.Lock()
        self._running = 0
        self._shared_seconds = 0.0  # This clock runs at 1/n of the speed while n transfers run.
        self._advanced_at = 0.0

    @property
    def rate(self) -> float | None:
        """The stored bytes a second that the tier moves while it is busy, if that is known."""
        with self._lock:
            return statistics.median(self._rates) if len(self._rates) >= MIN_SAMPLES else None

    @contextmanager
    def timing(self, size: int) -> Iterator[Transfer]:
        """Measure the transfer of `size` bytes that the block makes, unless it raises."""
        transfer = Transfer(size)
        if size < MIN_MEASURED_BYTES:
            yield transfer
            return
        began = self._advance(+1)
        try:
            yield transfer
        finally:
            seconds = self._advance(-1) - began
        if seconds > 0 and transfer.size:
            with self._lock:
                self._rates.append(transfer.size / seconds)
                self.measured_at = runtime.now()

    def _advance(self, change: int) -> float:
        """Count a transfer in or out, and return the time by the shared clock."""
        with self._lock:
            now = runtime.now()
            if self._running:
                self._shared_seconds += (now - self._advanced_at) / self._running
            self._advanced_at = now
            self._running += change
            return self._shared_seconds


class Trial(NamedTuple):
    """The bytes that compression has saved on one piece, and the time that it has taken."""

    saved: int
    pack_seconds: float
    unpack_seconds: float


class CompressionChoice:
    """Chooses for one tier, which times its transfers with `reads` and `writes`. Threads share it.

    `mode` is the setting. With encryption `auto` means off, since a size tells of the content.
    """

    def __init__(self, mode: str, is_encrypted: bool) -> None:
        self.mode = "off" if mode == "auto" and is_encrypted else mode
        self.reads = TransferMeter()
        self.writes = TransferMeter()
        self._trials: tuple[Trial, ...] = ()  # The latest comes last.
        self._next_trial_at = 0.0
        self._read_back_at = 0.0

    @property
    def is_on(self) -> bool:
        """Whether large chunks are being compressed."""
        if self.mode != "auto":
            return self.mode == "on"
        return self._speeds_up_writes() and self._speeds_up_reads()

    def compresses(self, slot: memoryview) -> bool:
        """Whether to compress the chunk in this slot. It may take a millisecond for a trial."""
        if self.mode == "auto":
            if len(slot) < MIN_BYTES:
                return False
            if runtime.now() >= self._next_trial_at:
                self._next_trial_at = runtime.now() + TRIAL_SECONDS
                self._trials = (*self._trials, _try_out(slot))[-MAX_TRIALS:]
        return self.is_on

    def wants_read_back(self, size: int) -> bool:
        """Whether the tier should read `size` bytes that it has just written, to time that."""
        if self.mode != "auto" or size < MIN_MEASURED_BYTES or not self._speeds_up_writes():
            return False
        if self.reads.rate is None:
            return True
        if runtime.now() - max(self.reads.measured_at, self._read_back_at) <= READ_BACK_SECONDS:
            return False
        self._read_back_at = runtime.now()  # The writes that end meanwhile need not read too.
        return True

    def _speeds_up_writes(self) -> bool:
        return self._pays(self.writes.rate, [trial.pack_seconds for trial in self._trials])

    def _speeds_up_reads(self) -> bool:
        return self._pays(self.reads.rate, [trial.unpack_seconds for trial in self._trials])

    def _pays(self, rate: float | None, seconds: list[float]) -> bool:
        """Whether the bytes that a piece saves would take the tier longer than these `seconds`."""
        if rate is None or not seconds:
            return False
        saved = statistics.median(trial.saved for trial in self._trials)
        return saved / rate > statistics.median(seconds)


def _try_out(slot: memoryview) -> Trial:
    """Pack and unpack a piece from the middle of a slot, which has at least two pieces' bytes."""
    start = len(slot) // 2 // HEADER_BYTES * HEADER_BYTES
    piece = slot[start : start + pieces.PIECE_BYTES]
    room = buffers.for_thread(pieces.PIECE_BYTES + pieces.MAX_PACKED_BYTES)
    unpacked = room[: pieces.PIECE_BYTES]
    packed = room[pieces.PIECE_BYTES :]
    pieces.pack(piece[:HEADER_BYTES], packed)  # A thread's first use of the coders is slow.

    def take(count: int) -> memoryview:
        nonlocal packed
        taken = packed[:count]
        packed = packed[count:]
        return taken

    began = runtime.now()
    size = pieces.pack(piece, packed)
    packed_at = runtime.now()
    pieces.unpack(take, unpacked)
    return Trial(len(piece) - size, packed_at - began, runtime.now() - packed_at)
