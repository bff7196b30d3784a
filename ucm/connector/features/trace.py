"""Writes an engine's requests to `trace_path`, for `ucm simulate`. See docs/sizing.md."""

import hashlib
import json
import os
import secrets
import time
from collections import OrderedDict, deque
from concurrent.futures import Future, wait

from ucm import runtime
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.scheduler.state import RequestState
from ucm.monitor import Monitor
from ucm.settings import SettingError
from ucm.store.chunk import slot_size

MAX_WAITING = 1024  # Lines that the disk has not taken yet. Further ones are dropped.
MAX_CHUNKS = 100_000  # Chunks whose tails are remembered.
MAX_TAILS = 8  # That follow one chunk.
CLOSE_SECONDS = 1.0


class TraceFile:
    """Several engines may append to one. All but the constructor runs on the recorder's thread."""

    def __init__(self, path: str, size: int) -> None:
        self._size = size
        try:
            # Without waiting for the reader of a named pipe.
            self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
            os.set_blocking(self._fd, True)
            self.secret = _read_secret(f"{path}.key")
        except OSError as error:
            raise SettingError(f"UCM setting trace_path: {error}") from None

    def append(self, fields: dict[str, object]) -> None:
        line = json.dumps(fields, separators=(",", ":")).encode() + b"\n"
        if (size := os.fstat(self._fd).st_size) + len(line) > self._size:
            raise OSError("the file has reached trace_size")
        if os.write(self._fd, line) < len(line):
            os.ftruncate(self._fd, size)  # Half a line would spoil the trace.
            raise OSError("the disk is full")


class Recorder:
    def __init__(self, file: TraceFile, layout: ChunkLayout, monitor: Monitor) -> None:
        self._file, self._layout, self._monitor = file, layout, monitor
        self._lane = runtime.lane("trace")
        self._writes: deque[Future[None]] = deque()
        self._ended = False
        # The end and the id of each recorded tail, by the id of the whole chunk before it.
        self._tails: OrderedDict[int, dict[int, int]] = OrderedDict()
        spans = (Span(group, 0, layout.chunk) for group in layout.full or layout.cached)
        self._block_bytes = sum(slot_size(layout.length(span)) for span in spans)

    def record(self, state: RequestState) -> None:
        """The request has ended."""
        while self._writes and self._writes[0].done():
            if (error := self._writes.popleft().exception()) and not self._ended:
                self._ended = True
                self._monitor.note("ended_traces", f"records no more requests: {error}")
        if self._ended or not (state.chain and state.asked and state.asked.tokens):
            return
        if len(self._writes) >= MAX_WAITING:
            return self._monitor.note("untraced_requests", "drops requests from its trace")
        self._writes.append(self._lane.submit(self._file.append, self._describe(state)))

    def close(self) -> None:
        wait(self._writes, CLOSE_SECONDS)
        self._lane.shutdown(wait=False)

    def _describe(self, state: RequestState) -> dict[str, object]:
        layout, chunk, request = self._layout, self._layout.chunk, state.request
        assert state.asked
        prompt, reply = request.num_prompt_tokens, request.num_output_tokens
        saved = len(state.saves.keys) // len(layout.full) if layout.full else 0
        ids = [self._id(state, (n + 1) * chunk) for n in range(max(prompt // chunk, saved))]
        parents = [0, *ids]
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
            "timestamp": round((time.time() - runtime.now() + state.asked.time) * 1000),
            "input_length": prompt,
            "output_length": reply,
            "hash_ids": ids[: prompt // chunk],
            "reply_ids": ids[prompt // chunk :],
            "tails": tails,
            "passed": passed,
            "device_tokens": state.asked.tokens.start,
            "block_tokens": chunk,
            "block_bytes": self._block_bytes,
        }

    def _id(self, state: RequestState, stop: int) -> int:
        """Of the prefix that ends there. 53 bits, which any reader of JSON keeps exactly."""
        keyable = min(state.request.num_tokens, state.save_limit(self._layout.lookahead))
        if not state.chain or stop + self._layout.lookahead > keyable:
            return secrets.randbits(53)
        key = state.chain.key(Span(0, stop, stop))
        return int.from_bytes(hashlib.blake2b(key, key=self._file.secret).digest()[:8], "big") >> 11

    def _remember(self, parent: int, stop: int, tail: int) -> None:
        tails = self._tails[parent] = self._tails.pop(parent, {}) | {tail: stop}
        if len(tails) > MAX_TAILS:
            del tails[next(iter(tails))]
        if len(self._tails) > MAX_CHUNKS:
            self._tails.popitem(last=False)


def _read_secret(path: str) -> bytes:
    """Engines that start at once all append one, and all use the first."""
    with open(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "r+b", 0) as file:
        if len(secret := file.read(32)) < 32:
            file.write(secrets.token_bytes(32))
            secret = os.pread(file.fileno(), 32, 0)
    return secret
