"""Brings a prompt's chunks into the pool before its request comes, from any lower tier.

A router or an agent asks for that with `prefetch` in the `kv_transfer_params` of any request, such
as one of a single token. Its value is the prompt's token ids. Nothing of that prompt is computed,
and the request that asks does not wait. Its salt and adapter apply, so it reaches no other tenant.
"""

from collections import deque
from typing import NamedTuple

from ucm import runtime
from ucm.connector.features.hints import note_ignored, prefer_named_peer
from ucm.connector.keys.extra_keys import UNLIMITED, ExtraKeys
from ucm.connector.keys.manager import KeyManager
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.load.finder import LookupMemo
from ucm.connector.scheduler.load.lookup import LookupLimits, Query
from ucm.connector.scheduler.load.prefetch import POOL_FRACTION
from ucm.connector.scheduler.load.search import Search
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import RequestState
from ucm.connector.scheduler.store_link import StoreLink
from ucm.monitor import Monitor

MAX_TOKENS = 1 << 20  # A prompt to fetch may have this many tokens.
MAX_WAITING = 16  # This many prompts may wait for their turn. The earliest are given up.
HASH_SECONDS = 0.001  # Each step spends about this long on hashing such a prompt.
TOKEN_LIMIT = (1 << 32) - 1  # Every token id is below this.
CHECKED_PER_STEP = 16_384  # Each step reads this many of a prompt's token ids.


class _Wish(NamedTuple):
    """A prompt that is to be fetched."""

    state: RequestState  # The request that has asked for it.
    given: list[object]
    tokens: list[int]  # This has those of the `given` ids that have been read so far.
    deadline: float


class AheadFetcher(Observer):
    """Runs one search at a time, and keeps no lease: what it reads simply stays in the pool."""

    def __init__(
        self,
        layout: ChunkLayout,
        keys: KeyManager,
        link: StoreLink,
        timeout: float,
        monitor: Monitor,
    ) -> None:
        self._layout = layout
        self._keys = keys
        self._link = link
        self._timeout = timeout
        self._monitor = monitor
        self._waiting: deque[_Wish] = deque(maxlen=MAX_WAITING)
        self._search: Search | None = None

    def arrived(self, state: RequestState) -> None:
        params = state.request.kv_transfer_params
        given = params.get("prefetch") if isinstance(params, dict) else None
        if isinstance(given, list) and 0 < len(given) <= MAX_TOKENS:
            self._waiting.append(_Wish(state, given, [], runtime.now() + self._timeout))
        elif given is not None:
            self._note_bad_value()

    def busy(self) -> bool:
        return bool(self._search or self._waiting)

    def step(self, ready: bool, idle: bool) -> None:
        if not self._search and self._waiting:
            self._prepare(self._waiting[0])
        if self._search:
            self._search.advance(runtime.now() + HASH_SECONDS)
            if self._search.done or self._search.connection is not self._link.ready:
                self._end_search()

    def settling(self) -> None:
        self.recover()

    def recover(self) -> None:
        self._waiting.clear()
        self._end_search()

    def _prepare(self, wish: _Wish) -> None:
        """Read some more of the first wish's tokens, or begin its search."""
        if runtime.now() > wish.deadline:
            self._waiting.popleft()
            return
        if len(wish.tokens) < len(wish.given):
            piece = wish.given[len(wish.tokens) : len(wish.tokens) + CHECKED_PER_STEP]
            tokens = _as_token_ids(piece)
            wish.tokens.extend(tokens)
            if len(tokens) < len(piece):
                self._waiting.popleft()
                self._note_bad_value()
            return
        connection = self._link.ready
        root = self._keys.root
        if not (connection and root and wish.state.extra_keys.done()):
            return
        self._waiting.popleft()
        extra_keys = wish.state.extra_keys.result()
        if extra_keys.media_names or not extra_keys.limit:
            return  # The request's media are no part of this prompt, or its adapter has no key.
        own = ExtraKeys(marks=[mark for mark in extra_keys.marks if not mark[0]])
        chain = self._keys.new_chain(root, wish.tokens, own)
        barred = wish.state.barred_tiers
        query = Query(chain, own, len(wish.tokens), 0, UNLIMITED, LookupMemo(), barred)
        room = int(connection.pool_size * POOL_FRACTION)
        limits = LookupLimits(room, streams=False, timeout=self._timeout, prefill_rate=0.0)
        self._search = Search(connection, self._layout, query, limits, self._monitor, True)
        prefer_named_peer(wish.state.request, self._search, self._layout)

    def _end_search(self) -> None:
        search = self._search
        self._search = None
        if search:
            search.release()

    def _note_bad_value(self) -> None:
        note_ignored(self._monitor, "prefetch", f"no list of 1 to {MAX_TOKENS} token ids")


def _as_token_ids(values: list[object]) -> list[int]:
    """Return those of the values that are token ids. Some routers turn numbers into floats."""
    return [
        int(value)
        for value in values
        if isinstance(value, int | float) and 0 <= value < TOKEN_LIMIT and value == int(value)
    ]
