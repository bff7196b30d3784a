"""If this engine freezes, the store may take back the leases of requests in vLLM's queue.

A search that outlasts its step declares its leases idle. From then on its offsets in the pool may
not be used until the store has confirmed that the leases still hold. That costs one round trip
within the step that promises the hit, and none for a hit that is found and loaded in one step.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from ucm import runtime
from ucm.connector.scheduler.load.search import Search
from ucm.store import messages
from ucm.store.calls import Call

# One step waits at most this long for confirmations. The time for searches is kept apart from it,
# because hashing can use that up.
CONFIRM_SECONDS = 0.010


@dataclass
class _Declared:
    """What one search has declared idle."""

    calls: set[int] = field(default_factory=set)  # The ids of the calls that hold the leases.
    confirmation: Call[bool] | None = None  # The question whether those leases still hold.
    is_awaited: bool = False  # In this step vLLM was told to ask again, for want of the answer.


class IdleLeases:
    """Knows which searches have idle leases."""

    def __init__(self) -> None:
        self._declared: WeakKeyDictionary[Search, _Declared] = WeakKeyDictionary()
        self._seconds_left = CONFIRM_SECONDS

    def __contains__(self, search: Search) -> bool:
        """Whether the search has idle leases, so that its hit must not be loaded."""
        return search in self._declared

    def declare(self, searches: Iterable[Search]) -> None:
        """Declare idle the leases of the searches that have not become loads by a step's end."""
        for search in searches:
            # Another host's leases are left out, since their confirmation would cost a step.
            held = [call.id for call in search.calls if call.held and not call.relayed]
            if not held:
                continue
            declared = self._declared.setdefault(search, _Declared())
            if declared.is_awaited:
                # Keep the open question, or a store that is slow to answer would never confirm.
                declared.is_awaited = False
                continue
            if declared.confirmation:  # Its answer will be out of date by the next step.
                declared.calls = set()
                declared.confirmation = None
            new = [call for call in held if call not in declared.calls]
            if new:
                declared.calls.update(new)
                search.connection.ask(messages.Idle(new))

    def end_step(self) -> None:
        self._seconds_left = CONFIRM_SECONDS

    def confirm(self, search: Search) -> bool | None:
        """Whether the hit of a search that is done can be promised. None means "ask again"."""
        declared = self._declared.get(search)
        if not declared:
            return True
        idle = [call.id for call in search.calls if call.held and call.id in declared.calls]
        if idle:
            if not declared.confirmation:
                declared.confirmation = self._ask(search, idle)
            if not declared.confirmation.done:
                declared.is_awaited = True
                return None
            if not declared.confirmation.result:
                return False
        del self._declared[search]
        return True

    def _ask(self, search: Search, calls: list[int]) -> Call[bool]:
        confirmation = search.connection.ask(messages.Use(calls))
        until = runtime.now() + self._seconds_left
        search.connection.poll_until(confirmation, until)
        self._seconds_left = until - runtime.now()
        return confirmation
