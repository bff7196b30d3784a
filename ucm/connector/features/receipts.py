"""Lets `ucm warm` learn what is stored of a prompt, without sending the prompt again.

A request with `receipt` in its `kv_transfer_params` gets a *receipt* in its reply: the keys of the
chunks that a hit on its prompt needs. A later request hands keys back as `check_receipt`, and its
reply tells which tier has each. So a check costs no prefill, and evicts nothing. Only somebody who
knows a prompt and its salt can know its keys, and could as well ask with that prompt.
"""

from ucm import runtime
from ucm.connector.features.hints import note_ignored
from ucm.connector.keys.hashing import group_and_tokens
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import RequestState
from ucm.connector.scheduler.store_link import StoreLink
from ucm.monitor import Monitor
from ucm.store.calls import Call
from ucm.store.chunk import KEY_BYTES
from ucm.store.protocol import Found, Tier

MAX_CHECKED_KEYS = 512  # One request may ask about this many keys.
PROBE_SECONDS = 0.08  # The store gets this long to ask the tiers that other stores write to.
WAIT_SECONDS = 0.1  # A reply waits for the store until this long after its request's arrival.


class Receipts(Observer):
    """Issues receipts, and checks them."""

    def __init__(self, layout: ChunkLayout, link: StoreLink, monitor: Monitor) -> None:
        self._layout = layout
        self._link = link
        self._monitor = monitor
        # This has each checking request's question to the store, and the deadline for the answer.
        self._checks: dict[RequestState, tuple[Call[Found], float]] = {}

    def arrived(self, state: RequestState) -> None:
        given = _parameter(state, "check_receipt")
        connection = self._link.ready
        if given is None or not connection:
            return
        try:
            keys = self._read_keys(given)
        except (TypeError, ValueError):
            note_ignored(self._monitor, "check_receipt", "no list of keys from a receipt")
            return
        self._checks[state] = (connection.probe(keys, PROBE_SECONDS), runtime.now() + WAIT_SECONDS)

    def reply_params(self, state: RequestState) -> dict[str, object]:
        check = self._checks.pop(state, None)
        if not (check or _parameter(state, "receipt")):
            return {}
        # MultiConnector dies if two connectors give the same key, so only the first one answers.
        if vars(state.request).setdefault("_ucm_receipts", self) is not self:
            return {}
        if check:
            return {"ucm_tiers": self._await_tiers(*check)}
        return {"ucm_receipt": self._issue(state)}

    def recover(self) -> None:
        self._checks.clear()

    def _issue(self, state: RequestState) -> dict[str, object]:
        """A request that has no keys, as while the weights are hashed, gets an empty receipt."""
        layout = self._layout
        chain = state.chain
        if not chain:
            return {"tokens": 0, "keys": []}
        tokens = state.request.num_prompt_tokens
        end = layout.reach(tokens, state.save_limit(layout.lookahead))
        if state.saves.enabled and state.saves.boundary:
            end = min(end, state.saves.boundary)  # vLLM may keep a recurrent state a block earlier.
        # A longer prompt does not need the first chunk of a drafter's window, which is not saved.
        spans = layout.spans(end, tokens=tokens + layout.chunk)
        return {"tokens": end, "keys": [chain.key(span).hex() for span in spans]}

    def _read_keys(self, given: object) -> list[bytes]:
        if not isinstance(given, list) or not 0 < len(given) <= MAX_CHECKED_KEYS:
            raise ValueError
        keys = list(map(bytes.fromhex, given))
        for key in keys:
            if len(key) != KEY_BYTES or group_and_tokens(key)[0] not in self._layout.cached:
                raise ValueError
        return keys

    def _await_tiers(self, call: Call[Found], deadline: float) -> list[str] | None:
        """Return the fastest tier that has each key, or None if the store has not told."""
        connection = self._link.ready
        if connection and not call.relayed:  # Another host's answer can only come with a step.
            connection.poll_until(call, deadline)
        if not call.result or call.result.paused:
            return None
        return [Tier(tier).label for tier in call.result.tiers]


def _parameter(state: RequestState, name: str) -> object:
    params = state.request.kv_transfer_params
    return params.get(name) if isinstance(params, dict) else None
