"""Reads recordings of coding agents, as kv-cache-tester publishes them. See docs/traces.md.

A recording is one JSON object for one conversation. Its ids count only within that file.
"""

import re
from collections.abc import Iterator
from typing import Annotated, TextIO

import msgspec
from msgspec import Meta, Struct, field

from ucm.simulation.block_size import MAX_BLOCK_TOKENS, fits
from ucm.simulation.requests import Trace, TraceRequest, chain_keys

MAX_CHARACTERS = 1 << 26  # The limit for one recording.
MAX_DEPTH = 16  # The limit for sub-agents within sub-agents.
MAX_BLOCKS = 200_000_000  # The limit for the prompts of all recordings together.
START_SECONDS = 120.0  # Each recording of a folder starts so long after the one before it.

_Count = Annotated[int, Meta(ge=0, le=1 << 40)]


class _Entry(Struct):
    """A request, or a sub-agent with requests of its own."""

    t: Annotated[float, Meta(ge=-1e12, le=1e12)]  # Seconds from the start of its agent.
    prompt: _Count = field(name="in", default=0)
    reply: _Count = field(name="out", default=0)
    hash_ids: list[int] = []
    requests: "list[_Entry] | None" = None


class _Recording(Struct):
    requests: list[_Entry]
    block_size: Annotated[int, Meta(ge=1, le=MAX_BLOCK_TOKENS)] = 64


def is_recording(start: str) -> bool:
    """Whether a file that starts with this text is a recording, and not a list of requests."""
    return '"input_length"' not in start and bool(re.search(r'"requests"\s*:\s*\[', start))


class Recordings:
    """Collects recordings into one trace. Its methods raise ValueError for a bad recording."""

    def __init__(self, block_tokens: int | None) -> None:
        """With `block_tokens`, it joins the recordings' blocks into blocks of that size."""
        self._block_tokens = block_tokens
        self._requests: list[TraceRequest] = []
        self._files = 0
        self._blocks = 0

    def add(self, file: TextIO, start: str = "") -> None:
        """Read one recording, of which `start` has been read already."""
        text = start + file.read(MAX_CHARACTERS)
        if len(text) >= MAX_CHARACTERS:
            raise ValueError(f"has more than the {MAX_CHARACTERS:,} characters of a recording")
        try:
            recording = msgspec.json.decode(text, type=_Recording, strict=False)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"is no recording of an agent: {error}") from None
        size = recording.block_size
        self._block_tokens = self._block_tokens or size
        if self._block_tokens % size:
            cause = f"has blocks of {size} tokens, which do not add up to {self._block_tokens}"
            raise ValueError(f"{cause}; give a multiple with --block-tokens")
        self._add_agent(recording.requests, size, self._files * START_SECONDS, depth=0)
        self._files += 1

    def trace(self) -> Trace:
        """The requests of all recordings so far, in the order of their times."""
        if not (self._requests and self._block_tokens):
            raise ValueError("holds no request with a prompt")
        return Trace(sorted(self._requests, key=lambda each: each.time or 0), self._block_tokens)

    def _add_agent(self, entries: list[_Entry], size: int, began: float, depth: int) -> None:
        assert self._block_tokens
        if depth > MAX_DEPTH:
            raise ValueError(f"has sub-agents more than {MAX_DEPTH} deep")
        joined = self._block_tokens // size
        for entry, keys in self._with_keys(entries, size):
            if entry.requests is not None:
                self._add_agent(entry.requests, size, began + entry.t, depth + 1)
            elif entry.prompt:
                blocks = keys[joined - 1 :: joined]
                self._requests.append(
                    TraceRequest(blocks, entry.prompt, entry.reply, time=began + entry.t)
                )
                self._blocks += len(blocks)
        if self._blocks > MAX_BLOCKS:
            cause = f"brings the recordings past {MAX_BLOCKS:,} blocks"
            raise ValueError(f"{cause}; join them with --block-tokens, or give fewer files")

    def _with_keys(self, entries: list[_Entry], size: int) -> Iterator[tuple[_Entry, list[int]]]:
        """A request reuses the keys of the one before it, which saves most of the hashing."""
        last_ids: list[int] = []
        last_keys: list[int] = []
        for entry in entries:
            if not fits(size, entry.prompt, len(entry.hash_ids)):
                cause = f"hash_ids must have one id for each {size} tokens of in"
                raise ValueError(f"request at t = {entry.t:g}: {cause}")
            ids = entry.hash_ids[: entry.prompt // size]
            shared = min(len(ids), len(last_ids))
            if ids[:shared] != last_ids[:shared]:
                shared = next(n for n in range(shared) if ids[n] != last_ids[n])
            before = last_keys[shared - 1] if shared else self._files
            last_keys = last_keys[:shared] + chain_keys(ids[shared:], before)
            last_ids = ids
            yield entry, last_keys
