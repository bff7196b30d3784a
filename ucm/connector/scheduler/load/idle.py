"""Lets the store take back the leases of requests that only wait, should this engine freeze.

A lookup that outlasts its step declares its leases idle. From then on its places in the pool mean
nothing, until the store has confirmed them. That is one round trip within the step that promises
the hit, and none for a hit that is found and loaded in one step.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from ucm import runtime
from ucm.connector.scheduler.load.lookup import Lookup
from ucm.store import messages
from ucm.store.calls import Call

# What one step waits for confirmations, apart from the lookups' time, which hashing can use up.
CONFIRM_SECONDS = 0.010


@dataclass
class _Declared:
    calls: set[int] = field(default_factory=set)  # The ids of the idle leases.
    use: Call[bool] | None = None  # The question whether they still hold.
    is_wanted: bool = False  # In this step vLLM was told to ask again, for want of the answer.


class IdleLeases:
    def __init__(self) -> None:
        self._declared: WeakKeyDictionary[Lookup, _Declared] = WeakKeyDictionary()
        self._seconds = CONFIRM_SECONDS  # Left in this step.

    def __contains__(self, lookup: Lookup) -> bool:
        """Whether its hit must not be loaded."""
        return lookup in self._declared

    def declare(self, lookups: Iterable[Lookup]) -> None:
        """Call at a step's end, with those that have not become loads."""
        for lookup in lookups:
            # A confirmation from another host would cost a step.
            if not (held := [call.id for call in lookup.calls if call.held and not call.relayed]):
                continue
            declared = self._declared.setdefault(lookup, _Declared())
            if declared.is_wanted:  # Or a store that is slow to answer would never confirm it.
                declared.is_wanted = False
                continue
            if declared.use:  # Its answer would be out of date.
                declared.calls, declared.use = set(), None
            if new := [call for call in held if call not in declared.calls]:
                declared.calls.update(new)
                lookup.connection.ask(messages.Idle(new))

    def end_step(self) -> None:
        self._seconds = CONFIRM_SECONDS

    def confirm(self, lookup: Lookup) -> bool | None:
        """Whether the hit of a lookup that is done can be promised. None for "ask again"."""
        if not (declared := self._declared.get(lookup)):
            return True
        if idle := [call.id for call in lookup.calls if call.held and call.id in declared.calls]:
            use = declared.use = declared.use or self._ask(lookup, idle)
            if not use.done:
                declared.is_wanted = True
                return None
            if not use.result:
                return False
        del self._declared[lookup]
        return True

    def _ask(self, lookup: Lookup, calls: list[int]) -> Call[bool]:
        use = lookup.connection.ask(messages.Use(calls))
        until = runtime.now() + self._seconds
        lookup.connection.poll_until(use, until)
        self._seconds = until - runtime.now()
        return use
