"""A request's state on the scheduler side. Only this file makes its transitions.

docs/internals/architecture.md draws them. What a request *holds* is not here: its leases are
with the LoadManager, and its references on blocks with the SavePlanner.
"""

from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from ucm import runtime
from ucm.connector import compat
from ucm.connector.keys.extra_keys import ExtraKeys
from ucm.connector.keys.hashing import Chain
from ucm.connector.keys.manager import KeyManager
from ucm.connector.scheduler.load.finder import LookupMemo
from ucm.connector.scheduler.params import RequestParams
from ucm.metrics import MissReason, UnsavedReason
from ucm.store.protocol import Tier

if TYPE_CHECKING:
    from vllm.v1.request import Request


class KVStatus(Enum):
    """How far a request has come, as far as its KV cache is concerned."""

    QUEUED = auto()  # vLLM has not asked about the request yet.
    LOOKUP = auto()  # vLLM asks about the request, until it has found blocks for it.
    LOADING = auto()  # The request waits for an asynchronous load.
    READY = auto()  # The request has its blocks, and none of its tokens has been scheduled.
    RUNNING = auto()
    FINISHING = auto()  # vLLM is done with the request, but its saves are still under way.
    DONE = auto()


TRANSITIONS = {
    KVStatus.QUEUED: {KVStatus.LOOKUP, KVStatus.FINISHING},
    KVStatus.LOOKUP: {KVStatus.LOADING, KVStatus.READY, KVStatus.FINISHING},
    KVStatus.LOADING: {KVStatus.READY, KVStatus.LOOKUP, KVStatus.FINISHING},
    KVStatus.READY: {KVStatus.RUNNING, KVStatus.LOOKUP, KVStatus.FINISHING},
    KVStatus.RUNNING: {KVStatus.LOOKUP, KVStatus.FINISHING},
    KVStatus.FINISHING: {KVStatus.DONE},
}


class MatchResult(NamedTuple):
    """What vLLM is told of a request's hit."""

    tokens: int = 0  # The tokens that UCM can load, beyond those on the device.
    miss: MissReason = MissReason.ABSENT  # Why the hit goes no further.
    is_async: bool = False


class Asked(NamedTuple):
    """The tokens that vLLM asked this connector for when it first admitted a request, and when."""

    tokens: range
    time: float


# Each status has a record of its own, with the fields that have a meaning only in that status.


@dataclass(eq=False)
class Queued:
    status: ClassVar = KVStatus.QUEUED
    memo: LookupMemo = field(default_factory=LookupMemo)  # The prefetcher fills this.


@dataclass(eq=False)
class Looking:
    status: ClassVar = KVStatus.LOOKUP
    memo: LookupMemo = field(default_factory=LookupMemo)
    resumed: bool = False  # The request has had blocks before, and its prompt has been counted.
    counts: bool = True  # Among the engine's UCM connectors, this one counts the request's tokens.
    agreed: bool = False  # The connectors have settled which of them counts the tokens.
    # These describe vLLM's latest question: the tokens on the device, those lacking, the answer.
    num_computed_tokens: int = 0
    num_asked_tokens: int = 0
    answer: MatchResult = field(default_factory=MatchResult)
    first_asked: float | None = None  # The time of the first question while UCM was ready.
    last_asked: float = 0.0
    expiries: int = 0  # How often the request's leases have ended before vLLM admitted it.

    @property
    def lookup_seconds(self) -> float:
        """The time from the first question while UCM was ready to the latest question."""
        return self.last_asked - (self.first_asked or self.last_asked)

    def ask(self, num_computed_tokens: int, num_asked_tokens: int, now: float) -> None:
        """Record vLLM's question. Until `reply`, its tokens count as unavailable."""
        self.num_computed_tokens = num_computed_tokens
        self.num_asked_tokens = num_asked_tokens
        self.answer = MatchResult(miss=MissReason.UNAVAILABLE)
        self.last_asked = now

    def start_clock(self) -> None:
        """Let `lookup_seconds` count from the latest question, unless it counts already."""
        self.first_asked = self.first_asked or self.last_asked

    def agree(self, counts: bool) -> None:
        self.counts = counts
        self.agreed = True

    def reply(self, answer: MatchResult) -> None:
        self.answer = answer

    def expire(self) -> None:
        self.expiries += 1


@dataclass(eq=False)
class LoadingAsync:
    status: ClassVar = KVStatus.LOADING
    loaded: dict[Tier, int]  # The tokens that UCM loads, by the tier that they come from.


@dataclass(eq=False)
class Ready:
    status: ClassVar = KVStatus.READY
    loaded: dict[Tier, int]


@dataclass(eq=False)
class Running:
    status: ClassVar = KVStatus.RUNNING
    began: int  # The tokens that the request had when it first ran, or last resumed.
    reuses_device: bool  # Some of the first `began` tokens came from vLLM's own prefix cache.


class Finishing:
    status: ClassVar = KVStatus.FINISHING


class Done:
    status: ClassVar = KVStatus.DONE


Phase = Queued | Looking | LoadingAsync | Ready | Running | Finishing | Done


@dataclass(eq=False)
class SaveProgress:
    """How far a request's saves have come. It outlasts preemptions. Positions are in tokens."""

    enabled: bool
    held: int = 0  # Whole chunks of full attention up to here are held for a save, or saved.
    boundary: int = 0  # The end of the last tail, window or state that was held.
    saved: int = 0  # All that is held up to here has gone to the SaveManager.
    due: int = 0  # There is nothing new to hold before this token.
    keys: list[bytes] = field(default_factory=list)  # The keys of the whole chunks so far.
    ends: list[bytes] = field(default_factory=list)  # The keys of tails, windows and states.
    tails: dict[int, list[bytes]] = field(default_factory=dict)  # The tails' keys, by their end.
    first_run_start: int | None = None  # The tokens that the request had when it first ran.
    stopped_by: UnsavedReason | None = None

    def stop(self, reason: UnsavedReason = UnsavedReason.DROPPED) -> None:
        """Save nothing more. Only the first `reason` is kept."""
        if self.enabled:
            self.stopped_by = reason
        self.enabled = False

    def skip_stored(self, end: int) -> None:
        """Save no whole chunk before `end`, because the store has those already."""
        self.held = max(self.held, end)
        self.saved = max(self.saved, end)

    def note_held(self, held: int, boundary: int, due: int) -> None:
        self.held = held
        self.boundary = boundary
        self.due = due

    def note_saved(self, end: int) -> None:
        self.saved = max(self.saved, end)

    def note_keys(self, whole: list[bytes], new: list[bytes]) -> list[bytes]:
        """Record the keys of further `whole` chunks, and those of a save's `new` chunks.

        Return the chain that the save belongs to: all whole chunks, and then the save's others.
        """
        self.keys += whole
        chain = list(dict.fromkeys([*self.keys, *new]))
        self.ends += chain[len(self.keys) :]
        return chain

    def note_tail(self, end: int, key: bytes) -> None:
        keys = self.tails.setdefault(end, [])
        if key not in keys:
            keys.append(key)

    def rewind(self, chunk_tokens: int) -> None:
        """Go back to the last save, because the blocks that were held beyond it have been freed."""
        self.boundary = min(self.boundary, self.saved)
        self.held = min(self.held, self.saved // chunk_tokens * chunk_tokens)
        self.due = 0


class Stopwatch:
    """Adds up the time between each `start` and the `stop` after it."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.started_at: float | None = None

    def start(self) -> None:
        """Start the watch, unless it runs already."""
        if self.started_at is None:
            self.started_at = runtime.now()

    def stop(self) -> None:
        if self.started_at is not None:
            self.seconds += runtime.now() - self.started_at
            self.started_at = None


class RequestState:
    """All that the scheduler side knows of one of vLLM's requests."""

    def __init__(
        self,
        request: "Request",
        params: RequestParams,
        extra_keys: Future[ExtraKeys],
        status_counts: Counter[KVStatus],
    ) -> None:
        """`extra_keys` is what the keys depend on besides tokens, such as media or an adapter.

        `status_counts` counts the engine's requests by status, and this one keeps it up to date.
        """
        self.request = request
        self.params = params
        self.extra_keys = extra_keys
        self.phase: Phase = Queued()
        self.chain: Chain | None = None  # Gives the keys, once weights and extra keys are hashed.
        self.saves = SaveProgress(enabled=params.max_offload_tokens > 0)
        self.load_failed = False  # After a failure it loads no more, or vLLM would retry for ever.
        self.asked: Asked | None = None  # This is set once the request has had blocks.
        # This runs while UCM keeps the request from running: in a lookup, from an answer "ask
        # again" until the next step, and in an asynchronous load.
        self.waiting = Stopwatch()
        # A feature may set these two when the request arrives.
        self.session: bytes | None = None  # Names the request's chat for the eviction policy.
        self.barred_tiers: frozenset[Tier] = frozenset()  # The request loads nothing from these.
        self._status_counts = status_counts
        status_counts[KVStatus.QUEUED] += 1

    @property
    def status(self) -> KVStatus:
        return self.phase.status

    @property
    def may_load(self) -> bool:
        return self.params.max_load_tokens > 0 and not compat.must_recompute(self.request)

    @property
    def loaded(self) -> dict[Tier, int]:
        """The tokens that UCM loads, by tier. It is empty again once the request runs."""
        return self.phase.loaded if isinstance(self.phase, LoadingAsync | Ready) else {}

    @property
    def num_final_tokens(self) -> int:
        """The tokens whose KV is final. vLLM's own count includes those in flight, and drafts."""
        request = self.request
        return min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens)

    def save_limit(self, lookahead: int) -> int:
        """Return how many of the request's tokens the key of a saved chunk may cover."""
        return min(self.extra_keys.result().limit, self.params.max_offload_tokens + lookahead)

    def find_chain(self, keys: KeyManager) -> Chain | None:
        """Return the request's chain of keys, or None while weights or extra keys are hashed."""
        if not self.chain and keys.root and self.extra_keys.done():
            self.chain = keys.new_chain(
                keys.root, self.request.all_token_ids, self.extra_keys.result()
            )
        return self.chain

    def forget_keys(self) -> None:
        """Drop the request's keys, because the weights have changed.

        If the request has KV from the old weights, all its later KV builds on that, and so it
        saves no more.
        """
        self.chain = None
        # Before 0.18, vLLM does not count the tokens of a load that is under way.
        has_kv = self.request.num_computed_tokens or self.loaded
        self.saves = SaveProgress(self.saves.enabled, stopped_by=self.saves.stopped_by)
        if has_kv:
            self.saves.stop(UnsavedReason.UNKEYABLE)
        if isinstance(self.phase, Queued | Looking):
            self.phase.memo = LookupMemo()

    # The transitions.

    def look_up(self) -> Looking:
        """vLLM asks about the request. From READY or RUNNING, that means it has lost its blocks."""
        phase = self.phase
        if isinstance(phase, Looking):
            return phase
        looking = Looking(phase.memo) if isinstance(phase, Queued) else Looking(resumed=True)
        self._enter(looking)
        return looking

    def allocate(self, loaded: dict[Tier, int], is_async: bool) -> None:
        """vLLM has found blocks for the request, and for the tokens that are `loaded` into them."""
        looking = self.phase
        if isinstance(looking, Looking) and not self.asked:
            start = looking.num_computed_tokens
            tokens = looking.num_asked_tokens if looking.counts else 0
            self.asked = Asked(range(start, start + tokens), looking.last_asked)
        self._enter(LoadingAsync(loaded) if is_async else Ready(loaded))
        if is_async:
            self.waiting.start()
        else:
            self.waiting.stop()  # vLLM may admit a request without waiting for UCM's answer.

    def end_load(self, good: bool) -> None:
        """The request's asynchronous load has ended. Unless it was `good`, vLLM will ask again."""
        self.waiting.stop()
        if good:
            self._enter(Ready(self.loaded))
            return
        self._enter(Looking(resumed=True))
        self.load_failed = True
        # What the store seemed to have may be damaged, so the request saves all of it again.
        self.saves.held = 0
        self.saves.saved = 0

    def run(self, start: int) -> Running:
        """vLLM has scheduled the request's tokens from `start` on."""
        if self.saves.first_run_start is None:
            self.saves.first_run_start = start
        running = Running(start, reuses_device=start > sum(self.loaded.values()))
        self._enter(running)
        return running

    def finish(self) -> None:
        """vLLM is done with the request."""
        self.waiting.stop()
        self._enter(Finishing())

    def retire(self) -> None:
        """The request's last save has ended."""
        self._enter(Done())

    def _enter(self, phase: Phase) -> None:
        if phase.status not in TRANSITIONS.get(self.status, ()):
            raise RuntimeError(f"a request cannot go from {self.status} to {phase.status}")
        self._status_counts[self.status] -= 1
        self._status_counts[phase.status] += 1
        self.phase = phase
