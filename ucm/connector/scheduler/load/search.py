"""One request's search for a hit: a lookup under the engine's root, between optional stages.

A *stage* is a generator that a feature adds in `Observer.searching`. The wait for a prefiller runs
before the lookup. A lookup under an older root and a partial match run after it, and may replace
the hit with a longer one.
"""

from collections.abc import Iterable
from typing import Any

from ucm.connector.keys.hashing import Chain
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.scheduler.load.finder import LookupMemo
from ucm.connector.scheduler.load.lookup import Hit, Lookup, LookupLimits, Query
from ucm.connector.scheduler.load.waiting import SearchClock, Steps, Wait
from ucm.metrics import MissReason
from ucm.monitor import Monitor
from ucm.store.calls import Call, Caller


class Search:
    """Call `advance` until it is `done`, and then read `hit`. Its leases last until `release`."""

    def __init__(
        self,
        connection: Caller,
        layout: ChunkLayout,
        query: Query,
        limits: LookupLimits,
        monitor: Monitor,
        is_prefetch: bool = False,
    ) -> None:
        """A search that `is_prefetch` only warms the pool, so a short hit is no fault."""
        self.connection = connection
        self.query = query
        self.is_prefetch = is_prefetch
        self.clock = SearchClock(limits.timeout)
        self.before: list[Steps] = []  # The stages that run before the lookup.
        self.after: list[Steps] = []  # The stages that run after the lookup.
        self.must_load = False  # The hit is loaded even where recomputing it would be faster.

        self.done = False
        self.hit = Hit()
        self.miss = MissReason.ABSENT  # Why the hit goes no further.
        self.ends: list[int] = []  # Where full attention would let a hit end, furthest first.
        # The request saves no whole chunk before this token, since the store has those. An observer
        # may lower it in `admitted`.
        self.stored = 0

        self._layout = layout
        self._monitor = monitor
        self._lookups: list[Lookup] = []
        self.lookup = self._add_lookup(query, limits)  # This one is under the engine's own root.
        self._steps = self._run()
        self._wait: Wait | None = None

    @property
    def takes_long(self) -> bool:
        """Whether the search waits for something that is not worth holding up a step for."""
        return bool(self._wait and self._wait.is_long)

    @property
    def is_short(self) -> bool:
        """Whether the store has answered, and the hit ends earlier than it could."""
        return bool(self.lookup.finder.found) and self.hit.end < self.lookup.top

    @property
    def calls(self) -> list[Call[Any]]:
        """The calls to the store that may hold leases."""
        return [call for lookup in self._lookups for call in lookup.finder.calls]

    @property
    def room_left(self) -> int:
        """The bytes that the search may still lease."""
        leased = sum(lookup.finder.leased_bytes for lookup in self._lookups)
        return self.lookup.limits.room - leased

    def advance(self, hash_until: float) -> bool:
        """Go on as far as the store's replies allow, and hash only until the time `hash_until`.

        Return whether the search now waits for something new.
        """
        self.clock.hash_until = hash_until
        moved = False
        while not self.done and (self._wait is None or self._wait.awaited.done):
            self._wait = next(self._steps, None)
            self.done = self._wait is None
            moved = True
        return moved and not self.done

    def release(self) -> None:
        """End the search, and all its leases."""
        for lookup in self._lookups:
            lookup.finder.release()
        self.done = True

    def chain_of(self, span: Span) -> Chain:
        """Return the chain of keys under which a chunk of the hit was found."""
        return self.hit.other_chains.get(span, self.query.chain)

    def keys(self, spans: Iterable[Span]) -> list[bytes]:
        """Return the keys under which these chunks of the hit were found."""
        return [self.chain_of(span).key(span) for span in spans]

    def require_load(self) -> None:
        """Have the hit read and loaded even where recomputing it would be faster."""
        self.must_load = True
        self.lookup.limits = self.lookup.limits._replace(prefill_rate=0.0)

    def lookup_under(self, chain: Chain) -> Lookup:
        """Make a further lookup, for a stage that seeks a longer hit under another root."""
        # What one root lacks, another may have, so the new lookup forgets what was absent.
        memo = LookupMemo(read=self.query.memo.read)
        query = self.query._replace(chain=chain, memo=memo, earlier_end=self.hit.end)
        limits = self.lookup.limits
        if self._layout.windows_and_states:
            taken = 0  # The longer hit will need none of the present one's chunks.
        elif self.hit.rest:
            taken = limits.room  # A stream holds no more than its first batch.
        else:
            taken = limits.room - self.room_left
        return self._add_lookup(query, limits._replace(taken=taken))

    def _add_lookup(self, query: Query, limits: LookupLimits) -> Lookup:
        monitor = None if self.is_prefetch else self._monitor
        lookup = Lookup(self.connection, self._layout, query, limits, self.clock, monitor)
        self._lookups.append(lookup)
        return lookup

    def _run(self) -> Steps:
        for stage in self.before:
            yield from self._guard(stage)
        yield from self.lookup.run()
        self.hit = self.lookup.hit
        self.miss = self.lookup.finder.miss
        self.ends = self.lookup.ends
        self.stored = self.lookup.stored
        for stage in self.after:
            yield from self._guard(stage)

    def _guard(self, stage: Steps) -> Steps:
        """Run a feature's stage, so that an exception costs only what the stage would have added.

        That is safe because a stage takes leases only through this search's finders, and because it
        replaces `hit` in one assignment, once the new hit is leased. A stage that ends the leases
        of `hit` clears it first, and only then can an exception cost the hit itself.
        """
        try:
            yield from stage
        except Exception:  # noqa: BLE001 - A feature's fault must not reach the request.
            message = "met an unexpected error in a stage of a search, and carries on"
            self._monitor.note("unexpected_errors", message, traceback=True)
