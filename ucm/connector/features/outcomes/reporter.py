"""Gathers the facts about each request, and passes them on once it has ended."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from ucm import runtime
from ucm.connector import compat
from ucm.connector.features.explain.explainer import Explainer, Explanation
from ucm.connector.features.savings import SavedPrefill
from ucm.connector.features.traffic import tenant_of
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import Looking, RequestState
from ucm.connector.scheduler.token_stats import Admission
from ucm.metrics import MissReason
from ucm.store.catalog import label

# A request may end before its load has, or before the causes of its miss are known. Its outcome
# waits at most this long for them.
WAIT_SECONDS = 3.0

Ending = Literal["finished", "aborted", "failed"]


class Outcome(msgspec.Struct):
    """One line of the request log. It holds no text, no tokens and no salt."""

    time: datetime  # When the request ended.
    request_id: str
    engine: str
    model: str
    adapter: str | None
    tenant: str
    ended: Ending
    prompt_tokens: int
    # The next five are those of `Explanation`.
    device_tokens: int
    hit_tokens: dict[str, int]
    missed_tokens: dict[str, int]
    miss: str | None
    diverged_at: int | None
    preemptions: int
    resumed_tokens: int  # UCM has loaded these after preemptions.
    waited_seconds: float
    saved_prefill_seconds: float | None


class Publisher(Observer, ABC):
    """Somewhere that outcomes go. It comes after the `OutcomeReporter` among the observers."""

    @abstractmethod
    def publish(self, state: RequestState, outcome: Outcome) -> None: ...


class EngineNames(NamedTuple):
    engine: str
    model: str


@dataclass
class _Progress:
    """What has happened to a request so far, besides its first admission."""

    loads: int = 0  # This many loads are under way.
    preemptions: int = 0
    resumed_tokens: int = 0


class _Ended(NamedTuple):
    """A request whose outcome is not published yet."""

    how: Ending
    time: datetime
    deadline: float


class OutcomeReporter(Observer):
    """Gives each request's outcome to the `publishers`. It must come after the `explainer`."""

    def __init__(
        self,
        names: EngineNames,
        explainer: Explainer,
        savings: SavedPrefill,
        publishers: Sequence[Publisher],
    ) -> None:
        explainer.explains_all = True
        self._names = names
        self._explainer = explainer
        self._savings = savings
        self._publishers = publishers
        self._progress: WeakKeyDictionary[RequestState, _Progress] = WeakKeyDictionary()
        self._ended: dict[RequestState, _Ended] = {}

    def admitted(self, state: RequestState, admission: Admission) -> None:
        if state.loaded:
            self._progress_of(state).loads += 1

    def load_ended(
        self, state: RequestState, looking: Looking, tokens: int, miss: MissReason | None
    ) -> None:
        progress = self._progress_of(state)
        progress.loads -= 1
        if looking.resumed and not miss:
            progress.resumed_tokens += tokens

    def preempted(self, state: RequestState) -> None:
        self._progress_of(state).preemptions += 1

    def finished(self, state: RequestState, failed: bool) -> None:
        # Of several connectors, the one that has counted the request reports it. If vLLM never
        # admitted the request, the first one does.
        if state.asked and not self._explainer.explanation_of(state):
            return
        if vars(state.request).setdefault("_ucm_reporter", self) is not self:
            return
        how: Ending = "finished"
        if failed:
            how = "failed"
        elif compat.was_aborted(state.request):
            how = "aborted"
        now = datetime.now(timezone.utc)
        self._ended[state] = _Ended(how, now, runtime.now() + WAIT_SECONDS)

    def step(self, ready: bool, idle: bool) -> None:
        for state, ended in list(self._ended.items()):
            is_open = self._progress_of(state).loads > 0 or self._explainer.is_analysing(state)
            if not is_open or runtime.now() >= ended.deadline:
                self._publish(state)

    def owes_work(self) -> bool:
        return bool(self._ended)

    def settling(self) -> None:
        self.step(ready=False, idle=True)

    def recover(self) -> None:
        self._ended.clear()

    def close(self) -> None:
        for state in list(self._ended):
            self._publish(state)

    def _progress_of(self, state: RequestState) -> _Progress:
        return self._progress.setdefault(state, _Progress())

    def _publish(self, state: RequestState) -> None:
        ended = self._ended.pop(state)
        request = state.request
        progress = self._progress_of(state)
        explanation = self._explainer.explanation_of(state) or Explanation(0, {}, {}, None)
        loaded = sum(explanation.hit_tokens.values()) + progress.resumed_tokens
        saved = self._savings.seconds_for(state, loaded)
        outcome = Outcome(
            time=ended.time,
            request_id=label(request.request_id),  # A client may choose it, at any length.
            engine=self._names.engine,
            model=self._names.model,
            adapter=label(request.lora_request.lora_name) if request.lora_request else None,
            tenant=tenant_of(state),
            ended=ended.how,
            prompt_tokens=request.num_prompt_tokens,
            device_tokens=explanation.device_tokens,
            hit_tokens=explanation.hit_tokens,
            missed_tokens=dict(explanation.missed_tokens),
            miss=explanation.miss,
            diverged_at=explanation.diverged_at,
            preemptions=progress.preemptions,
            resumed_tokens=progress.resumed_tokens,
            waited_seconds=round(state.waiting.seconds, 6),
            saved_prefill_seconds=None if saved is None else round(saved, 6),
        )
        for publisher in self._publishers:
            publisher.publish(state, outcome)
