"""Has each miss analysed, counts its causes, and explains it to a request that asks for that."""

from dataclasses import dataclass, field
from functools import partial

from ucm import runtime
from ucm.connector.features.explain.analysis import Miss, MissAnalysis
from ucm.connector.features.explain.causes import MissCauses
from ucm.connector.features.explain.digests import PromptTokens
from ucm.connector.features.explain.runner import AnalysisRunner
from ucm.connector.keys.manager import KeyManager
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import Looking, RequestState
from ucm.connector.scheduler.store_link import StoreLink
from ucm.connector.scheduler.token_stats import Admission
from ucm.metrics import Cause, MissReason
from ucm.monitor import Monitor
from ucm.store import messages
from ucm.store.protocol import Divergence


@dataclass
class Explanation:
    """A reply's `kv_transfer_params.ucm`."""

    device_tokens: int
    hit_tokens: dict[str, int]
    waited_seconds: float
    missed_tokens: dict[str, int] = field(default_factory=dict)
    miss: str | None = None
    diverged_at: int | None = None


class Explainer(Observer):
    """Finds the causes of the tokens that the core has counted as absent."""

    def __init__(
        self, layout: ChunkLayout, keys: KeyManager, link: StoreLink, model: str, monitor: Monitor
    ) -> None:
        """`model` is the name under which `ucm status` lists the prompts that have diverged."""
        self._keys = keys
        self._link = link
        self._model = model
        self._monitor = monitor
        self._runner = AnalysisRunner(layout, link)
        # Only requests with the parameter "explain" are in these two.
        self._explanations: dict[RequestState, Explanation] = {}
        self._analyses: dict[RequestState, MissAnalysis] = {}

    def admitted(self, state: RequestState, admission: Admission) -> None:
        looking = admission.looking
        if looking.resumed:
            return
        if looking.counts and state.params.explain:
            self._explanations[state] = Explanation(
                device_tokens=looking.num_computed_tokens,
                hit_tokens={tier.label: count for tier, count in state.loaded.items()},
                waited_seconds=looking.lookup_seconds,
                missed_tokens=dict(admission.missed),
                miss=next(iter(admission.missed), None),
            )
        if looking.num_asked_tokens > admission.offered:
            self._analyse(state, admission)

    def load_ended(
        self, state: RequestState, looking: Looking, tokens: int, miss: MissReason | None
    ) -> None:
        explanation = self._explanations.get(state)
        if not explanation or looking.resumed:
            return
        if looking.answer.is_async:
            explanation.waited_seconds += runtime.now() - looking.last_asked
        if miss:
            explanation.hit_tokens = {}
            explanation.miss = miss.value
            explanation.diverged_at = None
            missed = explanation.missed_tokens
            missed[miss.value] = missed.get(miss.value, 0) + tokens

    def finished(self, state: RequestState, failed: bool) -> None:
        analysis = self._analyses.pop(state, None)
        if state not in self._explanations:
            return
        # MultiConnector dies if two connectors give the same key, so only the first explains.
        if vars(state.request).setdefault("_ucm_explainer", self) is not self:
            del self._explanations[state]
        elif analysis:
            self._runner.hurry(analysis)

    def reply_params(self, state: RequestState) -> dict[str, object]:
        explanation = self._explanations.pop(state, None)
        if not explanation:
            return {}
        # This is a copy, because an analysis that ends late still changes the explanation.
        fields = vars(explanation) | {"missed_tokens": dict(explanation.missed_tokens)}
        fields["waited_seconds"] = round(explanation.waited_seconds, 6)
        if explanation.diverged_at is None:
            del fields["diverged_at"]
        return {"ucm": fields}

    def step(self, ready: bool, idle: bool) -> None:
        self._runner.step()

    def busy(self) -> bool:
        return self._runner.busy()

    def settling(self) -> None:
        self._runner.hurry()

    def recover(self) -> None:
        self._runner.abandon()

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
        if analysis and explanation:
            self._analyses[state] = analysis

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
