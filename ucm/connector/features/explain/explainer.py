"""Has each miss analysed, counts its causes, and explains it to a request that asks for that."""

from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from ucm.connector.features.explain.analysis import Miss, MissAnalysis
from ucm.connector.features.explain.causes import MissCauses
from ucm.connector.features.explain.digests import PromptTokens
from ucm.connector.features.explain.runner import AnalysisRunner
from ucm.connector.features.explain.unsaved import why_prompt_is_unsaved
from ucm.connector.keys.manager import KeyManager
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import Looking, RequestState
from ucm.connector.scheduler.store_link import StoreLink
from ucm.connector.scheduler.token_stats import Admission
from ucm.metrics import Cause, MissReason, UnsavedReason
from ucm.monitor import Monitor
from ucm.store import messages
from ucm.store.calls import Caller
from ucm.store.protocol import Divergence


@dataclass
class Explanation:
    """What became of a request's prompt tokens when vLLM first admitted it."""

    device_tokens: int
    hit_tokens: dict[str, int]  # These go by tier.
    missed_tokens: dict[str, int]  # These go by reason, or by cause if the reason is "absent".
    miss: str | None  # Why the hit went no further.
    diverged_at: int | None = None
    analysis: MissAnalysis | None = None  # Until this has ended, it may change the fields above.


class Explainer(Observer):
    """Finds the causes of the tokens that the core has counted as absent."""

    def __init__(
        self, layout: ChunkLayout, keys: KeyManager, link: StoreLink, model: str, monitor: Monitor
    ) -> None:
        """`model` is the name under which `ucm status` lists the prompts that have diverged."""
        # Without this, only a request with the parameter "explain" gets an `Explanation`.
        self.explains_all = False
        self._layout = layout
        self._keys = keys
        self._link = link
        self._model = model
        self._monitor = monitor
        self._runner = AnalysisRunner(layout, link)
        self._explanations: WeakKeyDictionary[RequestState, Explanation] = WeakKeyDictionary()
        self._incomplete: WeakKeyDictionary[RequestState, UnsavedReason] = WeakKeyDictionary()
        self._has_given_up = False  # The store is yet to hear that a request lacks some saves.

    def explanation_of(self, state: RequestState) -> Explanation | None:
        """There is none before the request's admission, or if another connector counts it."""
        return self._explanations.get(state)

    def is_analysing(self, state: RequestState) -> bool:
        """Whether the causes in the request's explanation are still to come."""
        explanation = self._explanations.get(state)
        return bool(explanation and self._runner.is_running(explanation.analysis))

    def admitted(self, state: RequestState, admission: Admission) -> None:
        looking = admission.looking
        if looking.resumed:
            return
        if looking.counts and (state.params.explain or self.explains_all):
            self._explanations[state] = Explanation(
                device_tokens=looking.num_computed_tokens,
                hit_tokens={tier.label: count for tier, count in state.loaded.items()},
                missed_tokens=dict(admission.missed),
                miss=next(iter(admission.missed), None),
            )
        if looking.num_asked_tokens > admission.offered:
            self._analyse(state, admission)

    def load_ended(
        self, state: RequestState, looking: Looking, tokens: int, miss: MissReason | None
    ) -> None:
        if not miss or looking.resumed:
            return
        explanation = self._explanations.get(state)
        if explanation:
            explanation.hit_tokens = {}
            explanation.miss = miss.value
            explanation.diverged_at = None
            missed = explanation.missed_tokens
            missed[miss.value] = missed.get(miss.value, 0) + tokens

    def finished(self, state: RequestState, failed: bool) -> None:
        reason = why_prompt_is_unsaved(state, self._layout, failed)
        if reason:
            self._incomplete[state] = reason

    def reply_params(self, state: RequestState) -> dict[str, object]:
        explanation = self._explanations.get(state) if state.params.explain else None
        # MultiConnector dies if two connectors give the same key, so only the first explains.
        if not explanation or vars(state.request).setdefault("_ucm_explainer", self) is not self:
            return {}
        if explanation.analysis:
            self._runner.hurry(explanation.analysis)
        fields = {
            "device_tokens": explanation.device_tokens,
            "hit_tokens": explanation.hit_tokens,
            "waited_seconds": round(state.waiting.seconds, 6),
            # This is a copy, because an analysis that ends late still changes the explanation.
            "missed_tokens": dict(explanation.missed_tokens),
            "miss": explanation.miss,
        }
        if explanation.diverged_at is not None:
            fields["diverged_at"] = explanation.diverged_at
        return {"ucm": fields}

    def retired(self, state: RequestState, connection: Caller | None) -> None:
        reason = state.saves.stopped_by or self._incomplete.get(state)
        if reason:
            self._monitor.count("unsaved_requests", labels=(reason.value,))
            self._has_given_up = True

    def step(self, ready: bool, idle: bool) -> None:
        self._runner.step()
        if self._has_given_up:
            connection = self._link.ready
            if connection:
                connection.tell(messages.SavesGivenUp())
            # The store must hear it again after the last batch of that request's prompt.
            self._has_given_up = self._runner.has_unsent

    def busy(self) -> bool:
        return self._runner.busy() or self._has_given_up

    def settling(self) -> None:
        self._runner.hurry()

    def recover(self) -> None:
        self._runner.abandon()
        self._has_given_up = False

    def close(self) -> None:
        self._runner.close()

    def _analyse(self, state: RequestState, admission: Admission) -> None:
        """Have the store remember the prompt, and ask it for causes if the tokens were absent."""
        chain = state.find_chain(self._keys)
        if not chain:
            return
        request = state.request
        looking = admission.looking
        hit_end = looking.num_computed_tokens + admission.offered
        keyable = min(request.num_tokens, state.extra_keys.result().limit)
        if keyable <= hit_end:
            return
        storable = min(keyable, state.params.max_offload_tokens)
        prompt = PromptTokens(chain, request.all_token_ids, keyable, storable)
        if not (looking.counts and looking.answer.miss is MissReason.ABSENT):
            self._runner.add(Miss(prompt, request.num_tokens, hit_end, {}), None)
            return
        looked_up = admission.search.lookup.finder.tiers if admission.search else {}
        explanation = self._explanations.get(state)
        miss = Miss(prompt, request.num_tokens, hit_end, looked_up)
        analysis = self._runner.add(miss, partial(self._hear_causes, explanation, storable))
        if explanation:
            explanation.analysis = analysis

    def _hear_causes(
        self, explanation: Explanation | None, storable: int, causes: MissCauses
    ) -> None:
        for cause, tokens in causes.tokens.items():
            self._monitor.count("absent_tokens", tokens, labels=(cause.value,))
        connection = self._link.ready
        if connection and causes.diverged_at is not None and causes.diverged_at < storable:
            missed = causes.tokens[Cause.CHANGED_PREFIX]
            divergence = Divergence(
                self._model, causes.diverged_at, 1, missed, causes.repeated_tokens
            )
            connection.tell(messages.Diverged(divergence))
        if explanation:
            # The causes take the place of the core's plain "absent".
            explanation.missed_tokens.pop(MissReason.ABSENT.value, None)
            explanation.missed_tokens |= {cause.value: n for cause, n in causes.tokens.items()}
            if explanation.miss == MissReason.ABSENT.value:
                explanation.miss = causes.first.value if causes.first else None
                explanation.diverged_at = causes.diverged_at
