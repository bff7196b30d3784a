"""Stand-ins for what the scheduler's decisions depend on: a layout, a store and vLLM's request."""

import logging
from collections import Counter
from itertools import count
from types import SimpleNamespace

from ucm import runtime
from ucm.connector.keys.extra_keys import ExtraKeys
from ucm.connector.layout.chunks import ChunkLayout, Rule
from ucm.connector.layout.groups import Group, Layer
from ucm.connector.scheduler.params import RequestParams
from ucm.connector.scheduler.state import RequestState
from ucm.monitor import Monitor
from ucm.store import messages
from ucm.store.calls import Call, Caller
from ucm.store.chunk import slot_size
from ucm.store.protocol import Found, Slot, Tier

BLOCK = 16
CHUNK = 32
CHECKPOINT = 128
WINDOW = 40
ROOT = b"\x01" * 32
RULES = {
    "full": Rule(lambda tokens: 0, False),
    "window": Rule(lambda tokens: max(tokens - WINDOW + 1, 0), False),
    "state": Rule(lambda tokens: tokens - 1, True),
}


def make_layout(*kinds):
    """Return a layout with one cache group of each of these kinds, which are keys of RULES."""
    groups = [Group(BLOCK, BLOCK, (Layer(kind, 1, 64, "half", "plain"),)) for kind in kinds]
    settings = SimpleNamespace(chunk_tokens=CHUNK, checkpoint_tokens=CHECKPOINT)
    return ChunkLayout(groups, [RULES[kind] for kind in kinds], settings)


def make_monitor():
    return Monitor(logging.getLogger("test"))


def make_state(tokens, status_counts=None, extra_keys=None, **params):
    """Return the state of a queued request whose prompt has this many tokens."""
    request = SimpleNamespace(
        request_id="request",
        num_tokens=tokens,
        num_prompt_tokens=tokens,
        num_computed_tokens=0,
        num_in_flight_tokens=0,
    )
    extra_keys = runtime.finished(extra_keys or ExtraKeys())
    counts = Counter() if status_counts is None else status_counts
    return RequestState(request, RequestParams(**params), extra_keys, counts)


def start_running(state, start=0):
    """Take a queued request to RUNNING, with `start` tokens on the device."""
    state.look_up()
    state.allocate({}, is_async=False)
    state.run(start)
    state.request.num_computed_tokens = start
    return state


class FakeStore(Caller):
    """Answers every call at once, from a table of chunks."""

    silent = lost = False

    def __init__(self, layout):
        self.asked = []  # The name of each call so far: "find", "probe" or "lease".
        self.leases = {}  # The keys that each call holds.
        self.damaged = set()  # These keys are found, and then cannot be read.
        self.rates = [0.0] * len(Tier)
        self._layout = layout
        self._chunks = {}  # Each key's tier and length.
        self._unprobed = set()  # The keys of remote chunks, which only a probe finds.
        self._ids = count()

    def put(self, chain, spans, tier=Tier.MEMORY):
        for span in spans:
            self._chunks[chain.key(span)] = (tier, self._layout.length(span))
            if tier is Tier.REMOTE:
                self._unprobed.add(chain.key(span))

    def ask(self, request):
        call = Call(next(self._ids), request, done=True)
        if isinstance(request, messages.Lease):
            self.asked.append("lease")
            call.result = [self._lease(call, key) for key in request.keys]
        else:
            call.result = self._find(call, request)
        return call

    def release(self, call):
        self.leases.pop(call, None)

    def tell(self, message): ...

    def commit(self, call): ...

    def poll(self, timeout=0.0): ...

    def _find(self, call, request):
        is_probe = request.probe_timeout is not None
        self.asked.append("probe" if is_probe else "find")
        if is_probe:
            self._unprobed -= set(request.keys)
        tiers = list(map(self._tier, request.keys))
        slots = [None] * len(tiers)
        room = request.lease_bytes
        for index in range(request.lease_from, len(tiers)):
            if tiers[index] is Tier.MEMORY:
                room -= slot_size(self._chunks[request.keys[index]][1])
                if room >= 0:
                    slots[index] = self._lease(call, request.keys[index])
        has_remote = any(tier is Tier.REMOTE for tier, _ in self._chunks.values())
        return Found(bytes(tiers), self.rates, 8 if has_remote else 0, True, True, slots=slots)

    def _tier(self, key):
        is_known = key in self._chunks and key not in self._unprobed
        return self._chunks[key][0] if is_known else Tier.ABSENT

    def _lease(self, call, key):
        tier = self._tier(key)
        if not tier or key in self.damaged:
            return None
        self.leases.setdefault(call, []).append(key)
        return Slot(0, self._chunks[key][1], tier)
