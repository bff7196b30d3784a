"""Reads which chat a request belongs to, which tiers it may load from, and from which peer.

vLLM defines `session_id` and `kv_load_tiers`, and UCM reads them as vLLM's own offloading does. A
router names a peer with vLLM's `remote_kv_source` or `remote_prefiller`, or Dynamo's `kv.fetch`.
"""

import hashlib
import ipaddress
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec

from ucm.connector import compat
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.load.search import Search
from ucm.connector.scheduler.load.waiting import Steps
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import RequestState
from ucm.monitor import Monitor
from ucm.store import messages
from ucm.store.protocol import MAX_KEYS, Tier

if TYPE_CHECKING:
    from vllm.v1.request import Request

MAX_NAME = 256  # A session's or a pin's name has at most this many characters.
MAX_ITEMS = 16  # Only this many items are read of any list that a request gives.
MAX_ADDRESS = 64  # An IP address has at most this many characters.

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


class SourceHints(Observer):
    """Tells the store which peer a router has named as the source of a request's chunks."""

    def __init__(self, layout: ChunkLayout) -> None:
        self._layout = layout

    def searching(self, state: RequestState, search: Search) -> None:
        prefer_named_peer(state.request, search, self._layout)


def prefer_named_peer(request: "Request", search: Search, layout: ChunkLayout) -> None:
    """Have the search ask the peer first that the request names, if it names one.

    The store only compares the address with those of the chunks' holders in its directory.
    """

    def tell(address: str) -> Steps:
        top = search.lookup.top
        yield from search.lookup.finder.hash_to(top)
        spans = layout.spans(top, after=search.lookup.start, tokens=search.query.num_tokens)
        search.connection.tell(messages.PreferPeer(search.keys(spans[:MAX_KEYS]), address))

    for host in _named_hosts(request):
        with suppress(ValueError):  # A name is never resolved.
            address = str(ipaddress.ip_address(host.strip("[]")))
            if len(address) <= MAX_ADDRESS and search.lookup.is_worthwhile(search.lookup.top):
                search.before.insert(0, tell(address))
            return


def _named_hosts(request: "Request") -> Iterator[str]:
    """Yield each host that the request's hints name as a source of its KV."""
    _, envelope = compat.session_and_hints(request)
    params = request.kv_transfer_params
    if not params and not envelope:
        return
    for name in ("remote_prefiller", "remote_kv_source"):
        host = _entry(params, name, "remote_host")
        if isinstance(host, str):
            yield host[:MAX_NAME]
    # Dynamo has sent its hint in each of these three places.
    payloads = [_entry(params, "router_hint"), *_fetch_payloads(_entry(params, "kv_hint"))]
    if envelope and envelope.protocol_version == "0.1":
        actions = map(msgspec.structs.asdict, envelope.actions[:MAX_ITEMS])
        payloads += _fetch_payloads({"protocol_version": "0.1", "actions": list(actions)})
    for payload in payloads:
        endpoint = _entry(payload, "source_control_endpoint")
        if isinstance(endpoint, str):
            with suppress(ValueError):
                yield urlsplit(endpoint[:MAX_NAME]).hostname or ""


def _fetch_payloads(envelope: object) -> Iterator[object]:
    """Yield the payload of each action `kv.fetch` in an envelope of hints."""
    actions = _entry(envelope, "actions")
    if _entry(envelope, "protocol_version") != "0.1" or not isinstance(actions, list):
        return
    for action in actions[:MAX_ITEMS]:
        version = _entry(action, "action_version")
        is_known = isinstance(version, str) and version.partition(".")[0] == "1"
        if is_known and _entry(action, "action_type") == "kv.fetch":
            yield _entry(action, "payload")


def _entry(value: Any, *names: str) -> object:
    """Return an entry of nested maps, or None if `value` has another shape."""
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    return value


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
