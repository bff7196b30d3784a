"""A request's state on the scheduler side. Only this file changes it.

docs/architecture.md draws the transitions. What a request *holds* is not here: its leases are with
the LoadManager, and its references on blocks with the SavePlanner.
"""

from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from ucm.connector import compat
from ucm.connector.features.hints import NO_HINTS
from ucm.connector.keys.extra_keys import ExtraKeys
from ucm.connector.keys.hashing import Chain
from ucm.connector.keys.manager import KeyManager
from ucm.connector.scheduler.load.lookup import Learned
from ucm.connector.scheduler.params import RequestParams
from ucm.metrics import MissReason
from ucm.store.protocol import Tier

if TYPE_CHECKING:
    from vllm.v1.request import Request


class Status(Enum):
    QUEUED = auto()  # vLLM has not asked about it yet.
    LOOKUP = auto()  # vLLM asks about it, until it has found blocks for it.
    LOADING = auto()  # It waits for an asynchronous load.
    READY = auto()  # It has its blocks, and none of its tokens has been scheduled.
    RUNNING = auto()
    FINISHING = auto()  # vLLM is done with it, but its saves are not.
    DONE = auto()


TRANSITIONS = {
    Status.QUEUED: {Status.LOOKUP, Status.FINISHING},
    Status.LOOKUP: {Status.LOADING, Status.READY, Status.FINISHING},
    Status.LOADING: {Status.READY, Status.LOOKUP, Status.FINISHING},
    Status.READY: {Status.RUNNING, Status.LOOKUP, Status.FINISHING},
    Status.RUNNING: {Status.LOOKUP, Status.FINISHING},
    Status.FINISHING: {Status.DONE},
}


class Answer(NamedTuple):
    """What vLLM is told of a request's hit."""

    tokens: int = 0  # Beyond those on the device.
    miss: MissReason = MissReason.ABSENT  # Why the hit goes no further.
    is_async: bool = False


class Asked(NamedTuple):
    """What vLLM asked of this connector when it first admitted a request."""

    tokens: range
    time: float


# One record for each status.


@dataclass(eq=False)
class Queued:
    status: ClassVar = Status.QUEUED
    learned: Learned = field(default_factory=Learned)  # By the prefetcher.


@dataclass(eq=False)
class Looking:
    status: ClassVar = Status.LOOKUP
    learned: Learned = field(default_factory=Learned)
    resumed: bool = False  # It has had blocks before, and its prompt has been counted.
    counts: bool = True  # Of the engine's UCM connectors, this one counts its tokens.
    agreed: bool = False  # The connectors have settled which one does.
    # Of vLLM's latest question: the tokens on the device, those that it lacks, and the answer.
    num_computed_tokens: int = 0
    num_asked_tokens: int = 0
    answer: Answer = field(default_factory=Answer)
    first_asked: float | None = None  # The time of the first question while UCM was ready.
    last_asked: float = 0.0
    expiries: int = 0  # Leases that ended because vLLM had stopped asking.

    def ask(self, num_computed_tokens: int, num_asked_tokens: int, now: float) -> None:
        self.num_computed_tokens, self.num_asked_tokens = num_computed_tokens, num_asked_tokens
        self.answer, self.last_asked = Answer(miss=MissReason.UNAVAILABLE), now

    def waited(self) -> float:
        """Seconds from the first call of this to the latest question."""
        self.first_asked = self.first_asked or self.last_asked
        return self.last_asked - self.first_asked

    @property
    def lookup_seconds(self) -> float:
        return self.last_asked - (self.first_asked or self.last_asked)

    def agree(self, counts: bool) -> None:
        self.counts, self.agreed = counts, True

    def reply(self, answer: Answer) -> None:
        self.answer = answer

    def expire(self) -> None:
        self.expiries += 1


@dataclass(eq=False)
class Loading:
    status: ClassVar = Status.LOADING
    loaded: dict[Tier, int]  # Tokens that UCM loads, by the tier that they come from.


@dataclass(eq=False)
class Ready:
    status: ClassVar = Status.READY
    loaded: dict[Tier, int]


@dataclass(eq=False)
class Running:
    status: ClassVar = Status.RUNNING
    began: int  # The tokens that it had when it first ran, or resumed.
    reuses_device: bool  # Some of those are vLLM's own hit.


class Finishing:
    status: ClassVar = Status.FINISHING


class Done:
    status: ClassVar = Status.DONE


Phase = Queued | Looking | Loading | Ready | Running | Finishing | Done


@dataclass(eq=False)
class SaveProgress:
    """How far a request's saves have come. It outlasts preemptions. Positions are in tokens."""

    enabled: bool
    held: int = 0  # Whole chunks of full attention up to here are held for a save, or saved.
    boundary: int = 0  # The end of the last tail, window or state that was held.
    saved: int = 0  # All that is held up to here has gone to the SaveManager.
    due: int = 0  # There is nothing new to hold before this token.
    keys: list[bytes] = field(default_factory=list)  # Of the whole chunks so far.
    ends: list[bytes] = field(default_factory=list)  # Of the tails, windows and states so far.
    tails: dict[int, list[bytes]] = field(default_factory=dict)  # The tails' keys, by their end.
    resumed: int | None = None  # The tokens that it had when it first ran.

    def stop(self) -> None:
        self.enabled = False

    def skip_stored(self, end: int) -> None:
        """The store has the whole chunks up to `end` already."""
        self.held, self.saved = max(self.held, end), max(self.saved, end)

    def note_held(self, held: int, boundary: int, due: int) -> None:
        self.held, self.boundary, self.due = held, boundary, due

    def note_saved(self, end: int) -> None:
        self.saved = max(self.saved, end)

    def note_keys(self, whole: list[bytes], new: list[bytes]) -> list[bytes]:
        """Takes the keys of further `whole` chunks, and those of a save's chunks. Returns the chain
        that the save belongs to."""
        self.keys += whole
        chain = list(dict.fromkeys([*self.keys, *new]))
        self.ends += chain[len(self.keys) :]
        return chain

    def note_tail(self, end: int, key: bytes) -> None:
        if key not in (keys := self.tails.setdefault(end, [])):
            keys.append(key)

    def rewind(self, chunk_tokens: int) -> None:
        """What was held but not saved has been let go."""
        self.boundary = min(self.boundary, self.saved)
        self.held = min(self.held, self.saved // chunk_tokens * chunk_tokens)
        self.due = 0


class RequestState:
    def __init__(
        self,
        request: "Request",
        params: RequestParams,
        extra_keys: Future[ExtraKeys],
        status_counts: Counter[Status],
    ) -> None:
        """`status_counts` counts an engine's requests by status, this one included."""
        self.request, self.params, self.extra_keys = request, params, extra_keys
        self.hints = NO_HINTS
        self.phase: Phase = Queued()
        self.chain: Chain | None = None  # Its keys, once the weights and its extra keys are hashed.
        self.saves = SaveProgress(enabled=params.max_offload_tokens > 0)
        self.load_failed = False  # Then it loads no more: vLLM would try the same hit for ever.
        self.awaited_prefiller = False  # A decoder waits for the hand-over once.
        self.asked: Asked | None = None  # Once it has had blocks.
        self._status_counts = status_counts
        status_counts[Status.QUEUED] += 1

    @property
    def status(self) -> Status:
        return self.phase.status

    @property
    def may_load(self) -> bool:
        return self.params.max_load_tokens > 0 and not compat.must_recompute(self.request)

    @property
    def loaded(self) -> dict[Tier, int]:
        return self.phase.loaded if isinstance(self.phase, Loading | Ready) else {}

    @property
    def num_final_tokens(self) -> int:
        """Tokens whose KV is final. vLLM's own count includes those in flight, and drafts."""
        request = self.request
        return min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens)

    def save_limit(self, lookahead: int) -> int:
        """The tokens that the key of a saved chunk may cover."""
        return min(self.extra_keys.result().limit, self.params.max_offload_tokens + lookahead)

    def find_chain(self, keys: KeyManager) -> Chain | None:
        """None while the weights or its extra keys are being hashed."""
        if not self.chain and keys.root and self.extra_keys.done():
            self.chain = keys.new_chain(
                keys.root, self.request.all_token_ids, self.extra_keys.result()
            )
        return self.chain

    def await_prefiller(self) -> None:
        self.awaited_prefiller = True

    def forget_keys(self) -> None:
        """The weights have changed. If it has KV of the old ones, all that follows builds on that
        and must not be saved."""
        self.chain = None
        # Before 0.18, vLLM does not count the tokens of a load that is under way.
        has_kv = self.request.num_computed_tokens or self.loaded
        self.saves = SaveProgress(self.saves.enabled and not has_kv)
        if isinstance(self.phase, Queued | Looking):
            self.phase.learned = Learned()

    # The transitions.

    def look_up(self) -> Looking:
        """vLLM asks about it. From READY or RUNNING, this means that it has lost its blocks."""
        phase = self.phase
        if not isinstance(phase, Looking):
            phase = Looking(phase.learned) if isinstance(phase, Queued) else Looking(resumed=True)
            self._enter(phase)
        return phase

    def allocate(self, loaded: dict[Tier, int], is_async: bool) -> None:
        """vLLM has found blocks for it, and for the tokens that are `loaded` into them."""
        if isinstance(looking := self.phase, Looking) and not self.asked:
            start, tokens = looking.num_computed_tokens, looking.num_asked_tokens * looking.counts
            self.asked = Asked(range(start, start + tokens), looking.last_asked)
        self._enter(Loading(loaded) if is_async else Ready(loaded))

    def end_load(self, good: bool) -> None:
        if good:
            return self._enter(Ready(self.loaded))
        self._enter(Looking(resumed=True))
        self.load_failed = True
        self.saves.held = self.saves.saved = 0  # What the store seemed to have may be damaged.

    def run(self, start: int) -> Running:
        """Its tokens from `start` on are scheduled."""
        if self.saves.resumed is None:
            self.saves.resumed = start
        self._enter(running := Running(start, reuses_device=start > sum(self.loaded.values())))
        return running

    def finish(self) -> None:
        self._enter(Finishing())

    def retire(self) -> None:
        """Its last save has ended."""
        self._enter(Done())

    def _enter(self, phase: Phase) -> None:
        if phase.status not in TRANSITIONS.get(self.status, ()):
            raise RuntimeError(f"a request cannot go from {self.status} to {phase.status}")
        self._status_counts[self.status] -= 1
        self._status_counts[phase.status] += 1
        self.phase = phase
