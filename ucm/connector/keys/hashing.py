"""Chunk keys: a chain of SHA-256 over all that decides a chunk's bytes. See docs/formats.md."""

import hashlib
import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from ucm import runtime
from ucm.connector.layout.chunks import Span

VERSION = 1
SLICE_TOKENS = 4096  # Hashed between two looks at the clock.

_ESCAPE = b"\xff\xff\xff\xff"  # No token has this id, so a mark cannot pass for tokens.
_SUFFIX = struct.Struct(">HI")  # The group, and the number of tokens.
_LINK_BYTES = 32 - _SUFFIX.size

Mark = tuple[int, bytes]  # A position, and what stands there besides its token id.


def field(tag: str, value: bytes | str) -> bytes:
    """Tagged and length-prefixed, so that neighbouring fields cannot run together."""
    data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
    return struct.pack("<B", len(tag)) + tag.encode() + struct.pack("<Q", len(data)) + data


def root_of(engine: str, weights: str) -> bytes:
    fields = field("ucm keys", str(VERSION)) + field("engine", engine) + field("weights", weights)
    return hashlib.sha256(fields).digest()


def group_and_tokens(key: bytes) -> tuple[int, int]:
    """Of the chunk that has this key."""
    return _SUFFIX.unpack_from(key, _LINK_BYTES)


class Chain:
    """One request's keys. `tokens` may grow, but what a key has covered must not change."""

    def __init__(
        self, root: bytes, tokens: Sequence[int], marks: Sequence[Mark], chunk: int, lookahead: int
    ) -> None:
        self._tokens, self._chunk, self._lookahead = tokens, chunk, lookahead
        self._marks = sorted(marks, key=lambda mark: mark[0])
        self._positions = [position for position, _ in self._marks]
        self._links = [root]  # At each multiple of `chunk`.
        self._between: dict[int, bytes] = {}

    @property
    def root(self) -> bytes:
        return self._links[0]

    @property
    def seed(self) -> bytes:
        """For digests of passages, which must differ by root, salt and adapter as keys do."""
        marks = (mark for position, mark in self._marks if not position)
        return hashlib.sha256(field("passages", self.root) + b"".join(marks)).digest()

    def copy(self) -> "Chain":
        """For another thread. It starts from what has been hashed so far."""
        other = self.under(self.root)
        other._links = self._links.copy()
        return other

    def under(self, root: bytes) -> "Chain":
        """The same request's keys from another root."""
        return Chain(root, self._tokens, self._marks, self._chunk, self._lookahead)

    def key(self, span: Span) -> bytes:
        group, start, stop = span
        link = self._between.get(stop + self._lookahead) or self._link(stop + self._lookahead)
        return link[:_LINK_BYTES] + _SUFFIX.pack(group, stop - start)

    def hash_until(self, position: int, deadline: float) -> int:
        """Hash the whole chunks before `position`, or as many as the time allows, and at least one
        slice. Returns the token up to which keys can now be had cheaply."""
        chunk = self._chunk
        goal, stride = position // chunk * chunk, max(SLICE_TOKENS // chunk, 1) * chunk
        while (hashed := (len(self._links) - 1) * chunk) < goal:
            self._link(hashed := min(hashed + stride, goal))
            if hashed < goal and runtime.now() >= deadline:
                return hashed
        return position

    def prepare(self, ends: range) -> None:
        """Hash in one pass for many ends that lie close together."""
        positions = [end + self._lookahead for end in ends if (end + self._lookahead) % self._chunk]
        self._between.update(zip(positions, self.links(positions), strict=True))

    def links(self, positions: Iterable[int]) -> Iterator[bytes]:
        """For each of these rising positions, a digest of all that comes before it."""
        for index, within in groupby(positions, lambda position: position // self._chunk):
            stops, start = list(within), index * self._chunk
            at, hasher = start, hashlib.sha256(self._link(start))
            ids = b"" if self._marks else self._stream(start, stops[-1])
            for stop in stops:
                plain = ids[4 * (at - start) : 4 * (stop - start)]
                hasher.update(plain or self._stream(at, stop))
                yield hasher.digest() if (at := stop) > start else self._link(start)

    def _link(self, position: int) -> bytes:
        index, rest = divmod(position, self._chunk)
        links = self._links
        while len(links) <= index:
            start = (len(links) - 1) * self._chunk
            links.append(self._extend(links[-1], start, start + self._chunk))
        if not rest:
            return links[index]
        return self._extend(links[index], position - rest, position)

    def _extend(self, link: bytes, start: int, stop: int) -> bytes:
        return hashlib.sha256(link + self._stream(start, stop)).digest()

    def _stream(self, start: int, stop: int) -> bytes:
        """Token ids as four bytes each, with every mark in front of the token at its position."""
        ids = array("I")
        ids.fromlist(list(self._tokens[start:stop]))  # Twice as quick as the constructor.
        if len(ids) != stop - start:
            raise IndexError("a key would cover tokens that are not known yet")
        if not self._marks:
            return ids.tobytes()
        parts, at = [], 0
        first, last = bisect_left(self._positions, start), bisect_left(self._positions, stop)
        for position, mark in self._marks[first:last]:
            parts += [ids[at : position - start].tobytes(), _ESCAPE, mark]
            at = position - start
        return b"".join([*parts, ids[at:].tobytes()])
