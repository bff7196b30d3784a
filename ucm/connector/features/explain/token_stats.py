"""Counts each token that vLLM asks for once, as a hit or under the cause of its miss, and tells a
request that wants to know."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from ucm import runtime
from ucm.connector.features.explain.analysis import Miss, MissAnalysis
from ucm.connector.features.explain.causes import Verdict
from ucm.connector.features.explain.digests import Prompt
from ucm.connector.features.explain.explainer import Explainer
from ucm.connector.keys.manager import KeyManager
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.load.lookup import Lookup
from ucm.connector.scheduler.state import Looking, RequestState
from ucm.connector.scheduler.store_link import StoreLink
from ucm.metrics import Cause, MissReason
from ucm.monitor import Monitor
from ucm.store import messages
from ucm.store.protocol import Divergence, Tier

# The requests of each UCM connector in one engine: by the connector's place, and the request's id.
Connectors = Mapping[int, Mapping[str, RequestState]]

# With these, a connector had chunks that would have made the hit longer.
_HAD_MORE = (MissReason.SLOW, MissReason.TOO_LARGE, MissReason.UNREADABLE)


@dataclass
class Explanation:
    """A reply's `kv_transfer_params.ucm`."""

    device_tokens: int
    hit_tokens: dict[str, int]
    waited_seconds: float
    missed_tokens: dict[str, int] = field(default_factory=dict)
    miss: str | None = None
    diverged_at: int | None = None


class TokenStats:
    def __init__(
        self,
        layout: ChunkLayout,
        keys: KeyManager,
        link: StoreLink,
        connectors: Connectors,
        model: str,
        monitor: Monitor,
    ) -> None:
        self.explainer = Explainer(layout, link)
        self._layout, self._keys, self._link, self._monitor = layout, keys, link, monitor
        self._connectors, self._model = connectors, model
        self._told: dict[RequestState, Explanation] = {}  # For requests with "explain".
        self._inquiries: dict[RequestState, MissAnalysis] = {}  # Of those.

    def admit(
        self, state: RequestState, looking: Looking, tokens: int, lookup: Lookup | None
    ) -> None:
        """vLLM has found blocks for a request, and has this connector load `tokens` of it."""
        asked, reason = looking.num_asked_tokens, looking.answer.miss
        if looking.resumed:
            self._monitor.count("resumed_tokens missed", max(asked - tokens, 0) * looking.counts)
            return
        # vLLM may pass over a hit, as when another connector loads the request.
        offered = min(max(looking.answer.tokens, tokens), asked)
        missed = {MissReason.NOT_WANTED.value: offered - tokens} if offered > tokens else {}
        if asked > offered:
            missed[reason.value] = missed.get(reason.value, 0) + asked - offered
        told = None
        if looking.counts:
            self._monitor.count("asked_tokens", asked)
            for name, count in missed.items():
                self._monitor.count(f"missed_tokens {name}", count)
            if state.params.explain:
                hit = {tier.label: count for tier, count in state.loaded.items()}
                waited, first = looking.lookup_seconds, next(iter(missed), None)
                told = Explanation(looking.num_computed_tokens, hit, waited, missed, first)
                self._told[state] = told
        if asked > offered:
            self._inquire(state, looking, offered, lookup, told)

    def load_ended(
        self,
        state: RequestState,
        looking: Looking,
        by_tier: dict[Tier, int],
        miss: MissReason | None,
    ) -> None:
        """With a `miss`, the load has failed."""
        tokens = sum(by_tier.values())
        if looking.resumed:
            return self._monitor.count(f"resumed_tokens {'missed' if miss else 'hit'}", tokens)
        if miss:
            self._monitor.count(f"missed_tokens {miss.value}", tokens)
        for tier, count in () if miss else by_tier.items():
            self._monitor.count(f"hit_tokens {tier.label}", count)
        if told := self._told.get(state):
            told.waited_seconds += (runtime.now() - looking.last_asked) * looking.answer.is_async
            if miss:
                told.hit_tokens, told.miss, told.diverged_at = {}, miss.value, None
                told.missed_tokens[miss.value] = told.missed_tokens.get(miss.value, 0) + tokens

    def finish(self, state: RequestState) -> dict[str, object]:
        """What the request's reply gets in its `kv_transfer_params`."""
        told, inquiry = self._told.pop(state, None), self._inquiries.pop(state, None)
        # MultiConnector dies if two of its connectors give the same key.
        if not told or vars(state.request).setdefault("_ucm_teller", self) is not self:
            return {}
        if inquiry:
            self.explainer.hurry(inquiry)
        fields = vars(told) | {"missed_tokens": dict(told.missed_tokens)}
        fields["waited_seconds"] = round(told.waited_seconds, 6)
        if told.diverged_at is None:
            del fields["diverged_at"]
        return {"ucm": fields}

    def choose_counter(self, state: RequestState, own: Looking) -> None:
        """Of the connectors in a MultiConnector, one counts a request: the first with a hit, which
        vLLM takes. Without any, one that knows more than that the tokens are absent."""
        if len(self._connectors) == 1 or own.agreed:
            return
        lookings = []
        for _, states in sorted(self._connectors.items()):
            other = states.get(state.request.request_id)
            phase = own if other is state else other and other.phase
            if isinstance(phase, Looking):
                lookings.append(phase)
        hits = (each for each in lookings if each.answer.tokens)
        losses = (each for each in lookings if each.answer.miss in _HAD_MORE)
        counting = next(hits, None) or next(losses, lookings[0])
        for each in lookings:
            each.agree(counts=each is counting)

    def _inquire(
        self,
        state: RequestState,
        looking: Looking,
        offered: int,
        lookup: Lookup | None,
        told: Explanation | None,
    ) -> None:
        """A prompt that missed for another reason than its absence is remembered too."""
        needs_cause = looking.counts and looking.answer.miss is MissReason.ABSENT
        if not (chain := state.find_chain(self._keys)):
            return
        request, hit_end = state.request, looking.num_computed_tokens + offered
        keyable = min(request.num_tokens, state.extra_keys.result().limit)
        if keyable <= hit_end:
            return
        lacking = lookup.lacking() if lookup and needs_cause else iter(())
        storable = min(keyable, state.params.max_offload_tokens)
        prompt = Prompt(chain, request.all_token_ids, keyable, storable)
        miss = Miss(prompt, request.num_tokens, hit_end, lacking)
        on_verdict = partial(self._hear, told, storable) if needs_cause else None
        inquiry = self.explainer.add(miss, on_verdict)
        if inquiry and told and needs_cause:
            self._inquiries[state] = inquiry

    def _hear(self, told: Explanation | None, storable: int, verdict: Verdict) -> None:
        for cause, tokens in verdict.tokens.items():
            self._monitor.count(f"absent_tokens {cause.value}", tokens)
        connection = self._link.ready
        if connection and verdict.diverged_at is not None and verdict.diverged_at < storable:
            cost = (verdict.tokens[Cause.CHANGED_PREFIX], verdict.repeated_tokens)
            divergence = Divergence(self._model, verdict.diverged_at, 1, *cost)
            connection.tell(messages.Diverged(divergence))
        if told:
            told.missed_tokens.pop(MissReason.ABSENT.value, None)
            told.missed_tokens |= {cause.value: n for cause, n in verdict.tokens.items()}
            if told.miss == MissReason.ABSENT.value:
                told.miss = verdict.cause.value if verdict.cause else None
                told.diverged_at = verdict.diverged_at
