"""What a client says of a request's future, and where it may load from.

vLLM defines `session_id`, `kv_hints` and `kv_load_tiers`, and these follow its own offloading.
"""

import hashlib
import math
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from ucm.connector import compat
from ucm.monitor import Monitor
from ucm.store.protocol import Tier

if TYPE_CHECKING:
    from vllm.v1.request import Request

MAX_NAME = 256  # Characters.
MAX_ITEMS = 16  # Actions, names to release, or tiers that are read of one request.
DEFAULT_SECONDS, MAX_SECONDS = 300.0, 3600.0  # Of a `cpu.retain`.

_LOCALITIES = {"LOCAL": {Tier.DISK}, "REMOTE": {Tier.REMOTE}, None: {Tier.DISK, Tier.REMOTE}}


class Hints(NamedTuple):
    """Each name is a digest, which no other salt or namespace gives."""

    session: bytes = b""
    retains: Mapping[bytes, float] = {}  # Seconds, by the pin's name.
    releases: tuple[bytes, ...] = ()
    barred: frozenset[Tier] = frozenset()  # The request loads nothing from these.


NO_HINTS = Hints()


class HintReader:
    def __init__(self, namespace: str, monitor: Monitor) -> None:
        self._namespace, self._monitor = namespace, monitor

    def read(self, request: "Request", pin_seconds: int) -> Hints:
        session, envelope = compat.session_and_hints(request)
        params = request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}
        if not (session or envelope or params):
            return NO_HINTS
        retains: dict[bytes, float] = {}
        releases = []
        for given, seconds in self._wishes(params, pin_seconds, envelope, session):
            if not (name := self._digest(given, request)):
                self._ignore("pin's name", f"no text of 1 to {MAX_NAME} characters")
            elif seconds:
                retains[name] = max(seconds, retains.get(name, 0.0))
            else:
                retains.pop(name, None)
                releases.append(name)
        barred = self._barred(params.get("kv_load_tiers"))
        return Hints(self._digest(session, request), retains, tuple(releases), barred)

    def _wishes(
        self, params: dict[str, Any], pin_seconds: int, envelope: Any, session: object
    ) -> Iterable[tuple[object, float]]:
        """Each pin's name with its seconds, or with 0 to release it."""
        if (names := params.get("unpin")) is not None:
            for name in names[:MAX_ITEMS] if isinstance(names, list) else [names]:
                yield name, 0
        if (name := params.get("pin_name")) is not None:
            if pin_seconds:
                yield name, pin_seconds
            else:
                self._ignore("pin_name", "given without pin_seconds")
        if not envelope or envelope.protocol_version != "0.1":
            return
        seen = set()
        own = (
            each for each in envelope.actions if each.action_type in ("cpu.retain", "cpu.release")
        )
        for action in islice(own, MAX_ITEMS):
            if action.action_version.partition(".")[0] != "1" or action.action_id in seen:
                continue
            seen.add(action.action_id)
            name, seconds = action.payload.get("lease_id"), action.payload.get("ttl_s")
            name = session if name is None else name
            if action.action_type == "cpu.release":
                yield name, 0
            elif seconds is None:
                yield name, DEFAULT_SECONDS
            elif type(seconds) in (int, float) and 0 < seconds < math.inf:
                yield name, min(seconds, MAX_SECONDS)
            else:
                self._ignore("ttl_s", "no number above 0")

    def _digest(self, name: object, request: "Request") -> bytes:
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
            return b""
        return hashlib.sha256(ascii((self._namespace, request.cache_salt, name)).encode()).digest()

    def _barred(self, matchers: object) -> frozenset[Tier]:
        """Memory is always allowed. Both lower tiers are of the medium STORAGE."""
        if matchers is None:
            return frozenset()
        listed = matchers[:MAX_ITEMS] if isinstance(matchers, list) else [None]
        allowed = [tiers for tiers in map(_match, listed) if tiers is not None]
        if len(allowed) < len(listed):
            self._ignore("kv_load_tiers", "no list of known media and localities")
        if listed and not allowed:
            return frozenset()
        return frozenset(_LOCALITIES[None].difference(*allowed))

    def _ignore(self, what: str, cause: str) -> None:
        self._monitor.note("bad_params", f"ignores a request's {what}: it is {cause}")


def _match(matcher: object) -> set[Tier] | None:
    if not isinstance(matcher, dict):
        return None
    given = map(matcher.get, ("medium", "locality"))
    medium, locality = (None if each is None else str(each).upper() for each in given)
    if medium not in ("CPU", "STORAGE", None) or locality not in _LOCALITIES:
        return None
    return set() if medium == "CPU" else _LOCALITIES[locality]
