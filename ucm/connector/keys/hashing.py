"""Chunk keys: a chain of SHA-256 over all that decides a chunk's bytes.

The *root* is a digest of the engine and its weights. A *link* is a digest of the root and of all
tokens before some position. A chunk's key is the link at its end, with a suffix that gives its
cache group and its length. See docs/internals/formats.md.
"""

import hashlib
import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from ucm import runtime
from ucm.connector.layout.chunks import Span

VERSION = 1
SLICE_TOKENS = 4096  # This many tokens are hashed between two checks of the deadline.

_ESCAPE = b"\xff\xff\xff\xff"  # No token has this id, so a mark cannot pass for tokens.
_SUFFIX = struct.Struct(">HI")  # A key ends with the group and the number of tokens.
_LINK_BYTES = 32 - _SUFFIX.size

# A mark is a position and the bytes that are hashed there besides the token id, such as a salt or
# an image's digest.
Mark = tuple[int, bytes]


def field(tag: str, value: bytes | str) -> bytes:
    """Encode a value with its tag and length, so that neighbouring fields cannot run together."""
    data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
    return struct.pack("<B", len(tag)) + tag.encode() + struct.pack("<Q", len(data)) + data


def root_of(engine: str, weights: str) -> bytes:
    """Return the root of all keys, given the engine's description and the weights' name."""
    fields = field("ucm keys", str(VERSION)) + field("engine", engine) + field("weights", weights)
    return hashlib.sha256(fields).digest()


def group_and_tokens(key: bytes) -> tuple[int, int]:
    """Return the cache group and the number of tokens of the chunk that has this key."""
    return _SUFFIX.unpack_from(key, _LINK_BYTES)


class Chain:
    """Computes one request's keys on demand, and keeps the links that it has hashed.

    Args:
        root: The digest that the chain starts from.
        tokens: The request's token ids. They may grow, but those that a key covers must not change.
        marks: What is hashed besides the token ids.
        chunk: The number of tokens in a whole chunk.
        lookahead: A key also covers this many tokens after its chunk, for a draft model's KV.
    """

    def __init__(
        self, root: bytes, tokens: Sequence[int], marks: Sequence[Mark], chunk: int, lookahead: int
    ) -> None:
        self._tokens = tokens
        self._chunk = chunk
        self._lookahead = lookahead
        self._marks = sorted(marks, key=lambda mark: mark[0])
        self._positions = [position for position, _ in self._marks]
        self._links = [root]  # These are the links at each multiple of `chunk`.
        self._between: dict[int, bytes] = {}  # `prepare` puts links at other positions here.

    @property
    def root(self) -> bytes:
        return self._links[0]

    @property
    def seed(self) -> bytes:
        """The seed for digests of passages, which differ by root, salt and adapter as keys do."""
        marks = (mark for position, mark in self._marks if not position)
        return hashlib.sha256(field("passages", self.root) + b"".join(marks)).digest()

    def copy(self) -> "Chain":
        """Return a chain for another thread, which starts with the links hashed so far."""
        other = self.under(self.root)
        other._links = self._links.copy()
        return other

    def under(self, root: bytes) -> "Chain":
        """Return the same request's chain under another root."""
        return Chain(root, self._tokens, self._marks, self._chunk, self._lookahead)

    def key(self, span: Span) -> bytes:
        """Return the key of the chunk that holds this span."""
        group, start, stop = span
        link = self._between.get(stop + self._lookahead) or self._link(stop + self._lookahead)
        return link[:_LINK_BYTES] + _SUFFIX.pack(group, stop - start)

    def hash_until(self, position: int, deadline: float) -> int:
        """Hash the whole chunks before `position`, and stop early once `deadline` has passed.

        It always makes some progress. Returns the token up to which keys are now cheap.
        """
        chunk = self._chunk
        goal = position // chunk * chunk
        stride = max(SLICE_TOKENS // chunk, 1) * chunk
        hashed = (len(self._links) - 1) * chunk
        while hashed < goal:
            hashed = min(hashed + stride, goal)
            self._link(hashed)
            if hashed < goal and runtime.now() >= deadline:
                return hashed
        return position

    def prepare(self, ends: range) -> None:
        """Hash in one pass the keys of many chunks whose ends lie close together."""
        positions = [end + self._lookahead for end in ends if (end + self._lookahead) % self._chunk]
        self._between.update(zip(positions, self.links(positions), strict=True))

    def links(self, positions: Iterable[int]) -> Iterator[bytes]:
        """Yield the link at each of these positions, which must be in rising order."""
        for index, within in groupby(positions, lambda position: position // self._chunk):
            stops = list(within)
            start = index * self._chunk
            at = start
            hasher = hashlib.sha256(self._link(start))
            # Without marks every token takes four bytes, so the chunk is encoded only once.
            ids = b"" if self._marks else self._stream(start, stops[-1])
            for stop in stops:
                plain = ids[4 * (at - start) : 4 * (stop - start)]
                hasher.update(plain or self._stream(at, stop))
                at = stop
                yield hasher.digest() if stop > start else self._link(start)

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
        """Encode token ids as four bytes each, with every mark in front of its position's token."""
        ids = array("I")
        ids.fromlist(list(self._tokens[start:stop]))  # This is twice as fast as the constructor.
        if len(ids) != stop - start:
            raise IndexError("a key would cover tokens that are not known yet")
        if not self._marks:
            return ids.tobytes()
        pieces = []
        at = 0
        first = bisect_left(self._positions, start)
        last = bisect_left(self._positions, stop)
        for position, mark in self._marks[first:last]:
            pieces += [ids[at : position - start].tobytes(), _ESCAPE, mark]
            at = position - start
        return b"".join([*pieces, ids[at:].tobytes()])
