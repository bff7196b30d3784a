"""Writes an engine's requests to `trace_path`, for `ucm simulate`. See docs/traces.md."""

import hashlib
import json
import os
import secrets
import time
from collections import deque
from concurrent.futures import Future, wait

from cachetools import FIFOCache

from ucm import runtime
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import RequestState
from ucm.monitor import Monitor
from ucm.settings import SettingError
from ucm.store.chunk import slot_size

MAX_WAITING = 1024  # With this many lines waiting for the disk, further ones are dropped.
MAX_CHUNKS = 100_000  # The tails after this many whole chunks are remembered.
MAX_TAILS = 8  # This many tails are remembered after any one whole chunk.
CLOSE_SECONDS = 1.0  # At shutdown, the last lines get this long to be written.


class TraceFile:
    """A trace of at most `size` bytes, to which several engines may append."""

    def __init__(self, path: str, size: int) -> None:
        self._size = size
        try:
            # O_NONBLOCK keeps this from waiting for the reader of a named pipe.
            self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
            os.set_blocking(self._fd, True)
            self.secret = _read_secret(f"{path}.key")
        except OSError as error:
            raise SettingError(f"UCM setting trace_path: {error}") from None

    def append(self, fields: dict[str, object]) -> None:
        """Write one request's line. This blocks, so it runs on the recorder's thread."""
        line = json.dumps(fields, separators=(",", ":")).encode() + b"\n"
        size = os.fstat(self._fd).st_size
        if size + len(line) > self._size:
            raise OSError("the file has reached trace_size")
        if os.write(self._fd, line) < len(line):
            os.ftruncate(self._fd, size)  # Half a line would spoil the trace.
            raise OSError("the disk is full")


class Recorder(Observer):
    """Writes a line for each request that ends. Its prefixes appear only as keyed ids."""

    def __init__(self, file: TraceFile, layout: ChunkLayout, monitor: Monitor) -> None:
        # The offset is taken once, so that a step of the wall clock distorts no gap in the trace.
        self._clock_offset = time.time() - runtime.now()
        self._file = file
        self._layout = layout
        self._monitor = monitor
        self._executor = runtime.executor("trace")
        self._writes: deque[Future[None]] = deque()
        self._ended = False  # A write has failed, so nothing more is recorded.
        # For the id of a whole chunk: the end of each recorded tail after it, by the tail's id.
        self._tails: FIFOCache[int, dict[int, int]] = FIFOCache(MAX_CHUNKS)
        spans = (Span(group, 0, layout.chunk) for group in layout.full or layout.cached)
        self._block_bytes = sum(slot_size(layout.length(span)) for span in spans)

    def finished(self, state: RequestState, failed: bool) -> None:
        if failed:
            return
        while self._writes and self._writes[0].done():
            error = self._writes.popleft().exception()
            if error and not self._ended:
                self._ended = True
                self._monitor.note("ended_traces", f"records no more requests: {error}")
        if self._ended or not (state.chain and state.asked and state.asked.tokens):
            return
        if len(self._writes) >= MAX_WAITING:
            self._monitor.note("untraced_requests", "drops requests from its trace")
            return
        self._writes.append(self._executor.submit(self._file.append, self._describe(state)))

    def close(self) -> None:
        wait(self._writes, CLOSE_SECONDS)
        self._executor.shutdown(wait=False)

    def _describe(self, state: RequestState) -> dict[str, object]:
        layout = self._layout
        chunk = layout.chunk
        assert state.asked
        prompt = state.request.num_prompt_tokens
        saved = len(state.saves.keys) // len(layout.full) if layout.full else 0  # Whole chunks.
        ids = [self._id(state, (n + 1) * chunk) for n in range(max(prompt // chunk, saved))]
        parents = [0, *ids]  # A tail within the chunk number n follows the id `parents[n]`.
        # These are the tails of earlier requests that this prompt runs through.
        passed = [
            (stop, tail)
            for parent in parents[: prompt // chunk + 1]
            for tail, stop in self._tails.get(parent, {}).items()
            if stop <= prompt and self._id(state, stop) == tail
        ]
        tails = [
            (stop, self._id(state, stop)) for stop in state.saves.tails if stop // chunk <= saved
        ]
        for stop, tail in tails:
            self._remember(parents[stop // chunk], stop, tail)
        return {
            "timestamp": round((self._clock_offset + state.asked.time) * 1000),
            "input_length": prompt,
            "output_length": state.request.num_output_tokens,
            "hash_ids": ids[: prompt // chunk],
            "reply_ids": ids[prompt // chunk :],
            "tails": tails,
            "passed": passed,
            "device_tokens": state.asked.tokens.start,
            "block_tokens": chunk,
            "block_bytes": self._block_bytes,
        }

    def _id(self, state: RequestState, stop: int) -> int:
        """Return the id of the prefix that ends at `stop`. Its 53 bits are exact in any JSON."""
        keyable = min(state.request.num_tokens, state.save_limit(self._layout.lookahead))
        if not state.chain or stop + self._layout.lookahead > keyable:
            return secrets.randbits(53)  # No other request could hit this prefix.
        key = state.chain.key(Span(0, stop, stop))
        return int.from_bytes(hashlib.blake2b(key, key=self._file.secret).digest()[:8], "big") >> 11

    def _remember(self, parent: int, stop: int, tail: int) -> None:
        tails = self._tails.pop(parent, {}) | {tail: stop}
        if len(tails) > MAX_TAILS:
            del tails[next(iter(tails))]
        self._tails[parent] = tails


def _read_secret(path: str) -> bytes:
    """Return the key of the trace's ids, which is made if there is none.

    Engines that start at once may each append one, and then all use the first.
    """
    with open(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "r+b", 0) as file:
        secret = file.read(32)
        if len(secret) < 32:
            file.write(secrets.token_bytes(32))
            secret = os.pread(file.fileno(), 32, 0)
    return secret
