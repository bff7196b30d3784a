"""Reads which chat a request belongs to, and which tiers it may load from.

vLLM defines `session_id` and `kv_load_tiers`, and UCM reads them as vLLM's own offloading does.
"""

import hashlib
from typing import TYPE_CHECKING

from ucm.connector import compat
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import RequestState
from ucm.monitor import Monitor
from ucm.store.protocol import Tier

if TYPE_CHECKING:
    from vllm.v1.request import Request

MAX_NAME = 256  # A session's or a pin's name has at most this many characters.
MAX_ITEMS = 16  # Only this many items are read of any list that a request gives.

_LOWER_TIERS = {Tier.DISK, Tier.PEER, Tier.REMOTE}
_LOCALITIES = {"LOCAL": {Tier.DISK}, "REMOTE": {Tier.PEER, Tier.REMOTE}, None: _LOWER_TIERS}


class HintReader(Observer):
    """Sets each request's `session` and `barred_tiers`."""

    def __init__(self, namespace: str, monitor: Monitor) -> None:
        self._namespace = namespace
        self._monitor = monitor

    def arrived(self, state: RequestState) -> None:
        request = state.request
        session, _ = compat.session_and_hints(request)
        state.session = digest_name(session, self._namespace, request)
        params = request.kv_transfer_params
        if isinstance(params, dict) and params.get("kv_load_tiers") is not None:
            state.barred_tiers = self._barred_tiers(params["kv_load_tiers"])

    def _barred_tiers(self, matchers: object) -> frozenset[Tier]:
        """Return the lower tiers that no entry of `kv_load_tiers` allows. Memory always is."""
        listed = matchers[:MAX_ITEMS] if isinstance(matchers, list) else [None]
        allowed = [tiers for tiers in map(_allowed_tiers, listed) if tiers is not None]
        if len(allowed) < len(listed):
            note_ignored(self._monitor, "kv_load_tiers", "no list of known media and localities")
        if listed and not allowed:  # No entry was understood, so the whole hint is ignored.
            return frozenset()
        return frozenset(_LOWER_TIERS.difference(*allowed))


def digest_name(name: object, namespace: str, request: "Request") -> bytes | None:
    """Return a digest of a client's name that no other salt or namespace gives, if it is valid."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
        return None
    return hashlib.sha256(ascii((namespace, request.cache_salt, name)).encode()).digest()


def note_ignored(monitor: Monitor, what: str, cause: str) -> None:
    """Count and log that a request's entry `what` has a bad value."""
    monitor.note("bad_params", f"ignores a request's {what}: it is {cause}")


def _allowed_tiers(matcher: object) -> set[Tier] | None:
    """Return the lower tiers that one entry of `kv_load_tiers` allows, or None if it is invalid."""
    if not isinstance(matcher, dict):
        return None
    medium = _upper(matcher.get("medium"))
    locality = _upper(matcher.get("locality"))
    if medium not in ("CPU", "STORAGE", None) or locality not in _LOCALITIES:
        return None
    # Both lower tiers are of the medium STORAGE.
    return set() if medium == "CPU" else _LOCALITIES[locality]


def _upper(value: object) -> str | None:
    return None if value is None else str(value).upper()
