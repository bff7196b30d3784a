"""Tells the store how much each tenant has asked for and hit, for `ucm status`."""

from weakref import WeakKeyDictionary

from ucm import runtime
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import Looking, RequestState
from ucm.connector.scheduler.store_link import StoreLink
from ucm.connector.scheduler.token_stats import Admission
from ucm.metrics import MissReason
from ucm.store.accounts import MAX_REPORTED, OTHERS, UNSALTED, Traffic
from ucm.store.catalog import salt_label
from ucm.store.messages import Served

REPORT_SECONDS = 1.0  # While requests run, the store is told this often.


def tenant_of(state: RequestState) -> str:
    """Return the name under which operators see the request's tenant. It is never the salt."""
    salt = state.request.cache_salt
    return salt_label(salt) if salt else UNSALTED


class TrafficReporter(Observer):
    """Adds up each tenant's traffic, and sends the sums now and then."""

    def __init__(self, link: StoreLink, model: str) -> None:
        self._link = link
        self._model = model
        self._unsent: dict[str, Traffic] = {}  # These go by tenant.
        self._loading_bytes: WeakKeyDictionary[Looking, int] = WeakKeyDictionary()
        self._sent_at = runtime.now()

    def admitted(self, state: RequestState, admission: Admission) -> None:
        looking = admission.looking
        if looking.resumed:
            return
        if state.loaded and admission.search:
            self._loading_bytes[looking] = admission.search.hit.size
        if looking.counts:
            traffic = self._traffic_of(state)
            traffic.requests += 1
            traffic.device_tokens += looking.num_computed_tokens
            traffic.asked_tokens += looking.num_asked_tokens

    def load_ended(
        self, state: RequestState, looking: Looking, tokens: int, miss: MissReason | None
    ) -> None:
        if not miss and not looking.resumed:
            traffic = self._traffic_of(state)
            traffic.hit_tokens += tokens
            traffic.hit_bytes += self._loading_bytes.pop(looking, 0)

    def step(self, ready: bool, idle: bool) -> None:
        if self._unsent and (idle or runtime.now() - self._sent_at >= REPORT_SECONDS):
            self._send()

    def owes_work(self) -> bool:
        return bool(self._unsent and self._link.ready)

    def settling(self) -> None:
        self._send()

    def recover(self) -> None:
        self._unsent = {}

    def _traffic_of(self, state: RequestState) -> Traffic:
        tenant = tenant_of(state)
        if len(self._unsent) >= MAX_REPORTED - 1 and tenant not in self._unsent:
            self._send()
            if self._unsent:  # The store is down.
                tenant = OTHERS
        return self._unsent.setdefault(tenant, Traffic())

    def _send(self) -> None:
        connection = self._link.ready
        if connection and self._unsent:
            connection.tell(Served(self._model, self._unsent))
            self._unsent = {}
            self._sent_at = runtime.now()
