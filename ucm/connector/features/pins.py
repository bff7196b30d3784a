"""Passes requests' pins on to the store. A *pin* keeps a prompt's chunks in memory for a time.

A client asks for one with `pin_seconds` or with vLLM's hint `cpu.retain`, and ends a named one with
`unpin` or `cpu.release`. A pin is made when its request has ended, and released when the releasing
request arrives.
"""

import math
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ucm.connector import compat
from ucm.connector.features.hints import MAX_ITEMS, MAX_NAME, digest_name, note_ignored
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import RequestState
from ucm.connector.scheduler.store_link import StoreLink
from ucm.monitor import Monitor
from ucm.store import messages
from ucm.store.calls import Caller

MAX_UNSENT = 1024  # At most this many releases wait for a store.
DEFAULT_SECONDS = 300.0  # A `cpu.retain` without a time lasts this long.
MAX_SECONDS = 3600.0  # No `cpu.retain` lasts longer.

Wish = tuple[object, float]  # A pin's name as the client gave it, and its seconds. 0 releases it.


class PinSender(Observer):
    """Reads each request's pins and releases, and sends them in the order that they were meant."""

    def __init__(
        self, layout: ChunkLayout, link: StoreLink, namespace: str, monitor: Monitor
    ) -> None:
        self._layout = layout
        self._link = link
        self._namespace = namespace
        self._monitor = monitor
        self._unsent: deque[bytes] = deque(maxlen=MAX_UNSENT)  # The names to be released.
        self._named: dict[RequestState, dict[bytes, float]] = {}  # Each request's seconds by name.
        # The requests that will pin under each name, unless it is released before they end.
        self._coming: dict[bytes, set[RequestState]] = {}

    def arrived(self, state: RequestState) -> None:
        pins: dict[bytes, float] = {}
        for given, seconds in self._read_wishes(state):
            name = digest_name(given, self._namespace, state.request)
            if not name:
                note_ignored(self._monitor, "pin's name", f"no text of 1 to {MAX_NAME} characters")
            elif seconds:
                pins[name] = max(seconds, pins.get(name, 0.0))
            else:
                pins.pop(name, None)
                self._coming.pop(name, None)
                self._unsent.append(name)
        if pins:
            self._named[state] = pins
        for name in pins:
            self._coming.setdefault(name, set()).add(state)

    def step(self, ready: bool, idle: bool) -> None:
        connection = self._link.ready
        if connection:
            self._send_releases(connection)

    def retired(self, state: RequestState, connection: Caller | None) -> None:
        named = self._named.pop(state, {})
        names = [name for name in named if state in self._coming.get(name, ())]
        for name in names:
            self._coming[name].remove(state)
            if not self._coming[name]:
                del self._coming[name]
        unnamed_seconds = 0 if named else state.params.pin_seconds
        if not (connection and state.chain and (names or unnamed_seconds)):
            return
        self._send_releases(connection)  # An earlier release must not end the new pin.
        layout = self._layout
        end = layout.reach(state.request.num_prompt_tokens, state.save_limit(layout.lookahead))
        keys = [state.chain.key(span) for span in layout.spans(min(end, state.saves.saved))]
        if unnamed_seconds:
            connection.pin(keys, unnamed_seconds)
        for name in names:
            connection.pin(keys, named[name], name)

    def _send_releases(self, connection: Caller) -> None:
        while self._unsent:
            connection.tell(messages.Unpin(self._unsent.popleft()))

    def _read_wishes(self, state: RequestState) -> Iterator[Wish]:
        params = state.request.kv_transfer_params
        if isinstance(params, dict):
            yield from self._read_params(params, state.params.pin_seconds)
        session, hints = compat.session_and_hints(state.request)
        if hints and hints.protocol_version == "0.1":
            yield from self._read_actions(hints.actions, session)

    def _read_params(self, params: dict[str, Any], pin_seconds: int) -> Iterator[Wish]:
        """Read UCM's own entries of `kv_transfer_params`."""
        released = params.get("unpin")
        if isinstance(released, list):
            yield from ((name, 0) for name in released[:MAX_ITEMS])
        elif released is not None:
            yield released, 0
        if params.get("pin_name") is None:
            return
        if pin_seconds:
            yield params["pin_name"], pin_seconds
        else:
            note_ignored(self._monitor, "pin_name", "given without pin_seconds")

    def _read_actions(self, actions: Any, session: object) -> Iterator[Wish]:
        """Read vLLM's `kv_hints`. An action without a name takes that of the request's session."""
        seen = set()
        own = (each for each in actions if each.action_type in ("cpu.retain", "cpu.release"))
        for action in islice(own, MAX_ITEMS):
            if action.action_version.partition(".")[0] != "1" or action.action_id in seen:
                continue
            seen.add(action.action_id)
            name = action.payload.get("lease_id")
            if name is None:
                name = session
            seconds = action.payload.get("ttl_s")
            if action.action_type == "cpu.release":
                yield name, 0
            elif seconds is None:
                yield name, DEFAULT_SECONDS
            elif type(seconds) in (int, float) and 0 < seconds < math.inf:
                yield name, min(seconds, MAX_SECONDS)
            else:
                note_ignored(self._monitor, "ttl_s", "no number above 0")
