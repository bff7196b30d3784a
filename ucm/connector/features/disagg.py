"""Disaggregated prefill: a prefiller saves a prompt's chunks, and a decoder waits for them.

The prefiller's reply carries a *promise*, which the router passes on to the decoder. Keys come from
content, so the promise need only say how far to wait for chunks. Any client can forge one, and
gains nothing but a wait for its own request.
"""

import re
import secrets
from itertools import islice
from weakref import WeakKeyDictionary, WeakSet

from ucm.connector.keys.manager import KeyManager
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.load.room import count_fitting
from ucm.connector.scheduler.load.search import Search
from ucm.connector.scheduler.load.waiting import Delay, SearchClock, Steps, Wait
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import RequestState
from ucm.connector.scheduler.token_stats import Admission
from ucm.metrics import MissReason
from ucm.monitor import Monitor
from ucm.store.protocol import Tier

_NAME = re.compile(r"ucm_[0-9a-f]{8}")  # A promise's key in kv_transfer_params.
_PROMISE = re.compile(r"([0-9a-f]{8}):([0-9]{1,9})")  # The start of the keys' root, and the tokens.
_UCM_ALONE = "ucm_alone"  # This entry says that the prefiller has no other connector.
MAX_ENTRIES = 64  # Only this many entries of kv_transfer_params are searched for promises.
# A decoder's pause between two looks for the chunks grows from the first value to the second.
FIRST_PAUSE_SECONDS = 0.002
MAX_PAUSE_SECONDS = 0.05


class Prefiller(Observer):
    """Adds the promise to each reply of an engine with the role `kv_producer`."""

    def __init__(self, keys: KeyManager, has_other_connectors: bool) -> None:
        self._keys = keys
        self._has_other_connectors = has_other_connectors
        self._reaches_decoders = True  # The store last said that saves reach other engines.
        self._name = f"ucm_{secrets.token_hex(4)}"  # MultiConnector dies of two equal names.

    def admitted(self, state: RequestState, admission: Admission) -> None:
        search = admission.search
        if not search:
            return
        search.stored = 0  # What this host has stored, the decoder's host may still lack.
        found = search.lookup.finder.found
        if found:
            self._reaches_decoders = found.writable

    def reply_params(self, state: RequestState) -> dict[str, object]:
        root = self._keys.root
        if not (root and state.saves.enabled and self._reaches_decoders):
            return {}
        tokens = min(state.request.num_prompt_tokens, state.saves.boundary)
        # The promise is text, because some routers turn numbers into floats.
        params: dict[str, object] = {self._name: f"{root[:4].hex()}:{tokens}"}
        # Another connector may give `do_remote_prefill` too, and MultiConnector would then raise.
        if not self._has_other_connectors:
            # With this, vLLM adds the prefiller's cached tokens, and the decoder reports those.
            params |= {"do_remote_prefill": True, _UCM_ALONE: True}
        return params


class Decoder(Observer):
    """Has an engine with the role `kv_consumer` wait for the chunks that a promise names."""

    def __init__(self, layout: ChunkLayout, monitor: Monitor) -> None:
        self._layout = layout
        self._monitor = monitor
        self.handed_over: WeakSet[RequestState] = WeakSet()  # A prefiller has computed these.
        self._has_waited: WeakSet[RequestState] = WeakSet()  # A request waits only once.
        # If a search is dropped while it waits, the next one goes on with the time that is left.
        self._clocks: WeakKeyDictionary[RequestState, SearchClock] = WeakKeyDictionary()

    def searching(self, state: RequestState, search: Search) -> None:
        if search.is_prefetch or state in self._has_waited:
            return
        promised = self._read_promise(search.query.chain.root, state.request.kv_transfer_params)
        if not promised:
            self._has_waited.add(state)
            return
        self.handed_over.add(state)
        search.require_load()  # A decoder is not there to prefill.
        alignment = self._layout.alignment
        end = min(promised, search.lookup.top) // alignment * alignment
        if search.lookup.is_worthwhile(end) and not search.lookup.finder.in_memory_only:
            search.before.append(self._await_chunks(state, search, end))
        else:
            self._has_waited.add(state)

    def _read_promise(self, root: bytes, params: object) -> int:
        """Return the tokens that a prefiller is publishing under this root, or 0."""
        if not isinstance(params, dict):
            return 0
        promises = {}
        for name, text in islice(params.items(), MAX_ENTRIES):
            if isinstance(text, str) and _NAME.fullmatch(str(name)):
                match = _PROMISE.fullmatch(text)
                if match:
                    promises[match[1]] = int(match[2])
        if promises and root[:4].hex() not in promises:
            self._monitor.note(
                "foreign_handovers",
                "recomputes what a prefiller publishes under other keys: give both the same "
                "weights, vLLM, attention backend, dtypes, chunk_tokens and namespace",
            )
        return promises.get(root[:4].hex(), 0)

    def _await_chunks(self, state: RequestState, search: Search, end: int) -> Steps:
        """Wait until the store has the chunks up to `end`, or until the request's time is up."""
        clock = self._clocks.setdefault(state, search.clock)
        layout = self._layout
        lookup = search.lookup
        finder = lookup.finder
        # The prefiller may lack the first chunk of a drafter's window, so that is not waited for.
        tokens = search.query.num_tokens + layout.chunk
        spans = layout.spans(end, after=search.query.num_computed_tokens, tokens=tokens)
        yield from finder.hash_to(end)
        yield from finder.find(spans)
        pause = FIRST_PAUSE_SECONDS
        has_read_ahead = False
        while missing := [span for span in spans if not finder.tiers[span]]:
            finder.release()  # Other requests may need the room meanwhile.
            if not (finder.found and finder.found.readable and clock.seconds_left):
                message = "recomputes what a prefiller did not deliver"
                lookup.note_fault("late_handovers", MissReason.SLOW, message)
                break
            yield from finder.probe(missing[: finder.found.probes or None])
            if finder.tiers[missing[0]]:
                continue
            arrived = spans[: spans.index(missing[0])]
            unread = [span for span in arrived if finder.tiers[span] > Tier.MEMORY]
            if unread and not has_read_ahead:  # Read these while the rest is on its way.
                yield from lookup.lease(unread[: count_fitting(layout, unread, lookup.limits.room)])
                finder.release()
                has_read_ahead = True
            yield Wait(Delay(pause), is_long=True)
            pause = min(1.5 * pause, MAX_PAUSE_SECONDS)
        self._has_waited.add(state)
        search.clock.restart()


class PulledRequests(Observer):
    """Leaves a request alone if another connector, such as NIXL's, is about to fetch its KV.

    A lookup would only hold that fetch up.
    """

    def allows_load(self, state: RequestState) -> bool:
        params = state.request.kv_transfer_params
        if not isinstance(params, dict):
            return True
        return not params.get("do_remote_prefill") or bool(params.get(_UCM_ALONE))
