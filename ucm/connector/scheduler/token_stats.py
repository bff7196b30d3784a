"""Counts each token that vLLM asks for exactly once: as a hit, or under the reason for its miss."""

from collections.abc import Mapping
from typing import NamedTuple

from ucm.connector.scheduler.load.search import Search
from ucm.connector.scheduler.state import Looking, RequestState
from ucm.metrics import MissReason
from ucm.monitor import Monitor
from ucm.store.protocol import Tier

# The requests of each UCM connector in one engine, by the connector's place and the request's id.
Connectors = Mapping[int, Mapping[str, RequestState]]

# With these reasons, a connector had chunks that would have made the hit longer.
_HAD_MORE = (MissReason.SLOW, MissReason.TOO_LARGE, MissReason.UNREADABLE)


class Admission(NamedTuple):
    """What became of a request's lookup when vLLM allocated its blocks."""

    looking: Looking  # vLLM's last question, and UCM's answer.
    search: Search | None  # None if the store was never asked.
    offered: int  # The tokens that UCM could have loaded, whether or not vLLM took them.
    missed: dict[str, int]  # The tokens that are not loaded, by reason, in the prompt's order.


class TokenStats:
    """Keeps the metrics of the tokens that were on the device, asked for, hit, missed, resumed."""

    def __init__(self, connectors: Connectors, monitor: Monitor) -> None:
        self._connectors = connectors
        self._monitor = monitor

    def choose_counting_connector(self, state: RequestState, own: Looking) -> None:
        """Settle which of the UCM connectors in a MultiConnector counts this request.

        It is the first one with a hit, since vLLM takes that hit. Without any hit, it is one that
        had chunks but could not use them.
        """
        if len(self._connectors) == 1 or own.agreed:
            return
        lookings = []
        for _, states in sorted(self._connectors.items()):
            other = states.get(state.request.request_id)
            if other and isinstance(other.phase, Looking):
                lookings.append(other.phase)
        hits = [each for each in lookings if each.answer.tokens]
        losses = [each for each in lookings if each.answer.miss in _HAD_MORE]
        counting = (hits or losses or lookings)[0]
        for each in lookings:
            each.agree(counts=each is counting)

    def admit(self, looking: Looking, tokens: int, search: Search | None) -> Admission:
        """Count the misses of a request for which vLLM has this connector load `tokens`.

        Those tokens are counted later, by `load_ended`.
        """
        asked = looking.num_asked_tokens
        offered = min(max(looking.answer.tokens, tokens), asked)
        missed: dict[str, int] = {}
        # vLLM may pass over a hit, as when another connector loads the request.
        if offered > tokens:
            missed[MissReason.NOT_WANTED.value] = offered - tokens
        if asked > offered:
            reason = looking.answer.miss.value
            missed[reason] = missed.get(reason, 0) + asked - offered
        if looking.counts and looking.resumed:
            self._monitor.count("resumed_tokens", max(asked - tokens, 0), labels=("missed",))
        elif looking.counts:
            self._monitor.count("device_tokens", looking.num_computed_tokens)
            self._monitor.count("asked_tokens", asked)
            for reason, count in missed.items():
                self._monitor.count("missed_tokens", count, labels=(reason,))
        return Admission(looking, search, offered, missed)

    def load_ended(
        self, looking: Looking, by_tier: dict[Tier, int], miss: MissReason | None
    ) -> None:
        """Count a load's tokens, which are given `by_tier`. If it failed, `miss` says why."""
        tokens = sum(by_tier.values())
        if looking.resumed:
            self._monitor.count("resumed_tokens", tokens, labels=("missed" if miss else "hit",))
        elif miss:
            self._monitor.count("missed_tokens", tokens, labels=(miss.value,))
        else:
            for tier, count in by_tier.items():
                self._monitor.count("hit_tokens", count, labels=(tier.label,))
