"""Joins the sums of traffic and the census of stored bytes to a store."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from heapq import nlargest
from typing import NamedTuple

from ucm import runtime
from ucm.store import messages
from ucm.store.accounts import Account, Accounts, Traffic
from ucm.store.catalog import ChunkFilter
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.session import IncomingCall
from ucm.store.features.accounts.census import MAX_MODELS, Census, Holdings
from ucm.store.features.accounts.traffic import TrafficSums
from ucm.store.protocol import StoreError

MAX_TENANTS = 8192  # The traffic of this many tenants is kept apart.
LISTED = 10  # This many tenants are listed for their hits, and this many for each tier's bytes.
WAIT_SECONDS = 2.0  # A question waits this long for a census, and then gets an older count.
REST_FACTOR = 10  # After a census that took longer than that, none begins for ten times as long.
MAX_QUESTIONS = 64  # This many questions may wait at once.


class _Question(NamedTuple):
    call: IncomingCall
    tenant: str | None


class Accounting:
    """Handles `messages.Served` and `ListAccounts`."""

    def __init__(self, store: Dispatcher) -> None:
        self._store = store
        self._models = TrafficSums(MAX_MODELS)
        self._tenants = TrafficSums(MAX_TENANTS)
        self._census: Census | None = None  # It is made when the first question comes.
        self._steps: Iterator[bool] | None = None  # This is the count that is under way.
        self._counting: dict[str, Holdings] = {}  # What that count has found so far, by tier.
        self._counted: dict[str, Holdings] = {}  # What the last whole count has found.
        self._began_at = 0.0
        self._rest_until = 0.0
        self._questions: list[_Question] = []
        store.register(messages.Served, self._served)
        store.register(messages.ListAccounts, self._list)
        store.hooks.tick.add(self._tick)
        store.hooks.erase.add(self._forget_counts)

    def _forget_counts(self, choice: ChunkFilter) -> None:
        """No answer after an erasure may show the bytes from before it."""
        self._counted = {}
        self._rest_until = 0.0

    def _served(self, call: IncomingCall, message: messages.Served) -> None:
        for tenant, traffic in message.by_tenant.items():
            self._models.add(message.model, traffic)
            self._tenants.add(tenant, traffic)

    def _list(self, call: IncomingCall, message: messages.ListAccounts) -> None:
        if len(self._questions) >= MAX_QUESTIONS:
            raise StoreError(f"{MAX_QUESTIONS} questions about accounts wait already")
        self._questions.append(_Question(call, message.tenant))
        if not self._steps and runtime.now() >= self._rest_until:
            self._census = self._census or Census(self._store)
            self._counting = {}
            self._steps = self._census.count(self._counting)
            self._began_at = runtime.now()
        self._store.wake()

    def _tick(self) -> None:
        if self._steps:
            self._advance(self._steps)
        if self._steps and runtime.now() - self._began_at < WAIT_SECONDS:
            return
        while self._questions:
            call, tenant = self._questions.pop()
            call.reply(self._accounts(tenant))

    def _advance(self, steps: Iterator[bool]) -> None:
        waits_for_disk = next(steps, None)
        if waits_for_disk is None:
            self._steps = None
            self._counted = self._counting
            seconds = runtime.now() - self._began_at
            if seconds > WAIT_SECONDS:
                self._rest_until = runtime.now() + REST_FACTOR * seconds
        elif not waits_for_disk:
            self._store.wake()

    def _accounts(self, only_tenant: str | None) -> Accounts:
        holdings = self._counted or self._counting
        by_model = {tier: each.by_model for tier, each in holdings.items()}
        by_tenant = {tier: each.by_tenant for tier, each in holdings.items()}
        models = [*self._models.by_name, *(name for each in by_model.values() for name in each)]
        tenants = [only_tenant] if only_tenant else self._largest_tenants(by_tenant.values())
        disk = self._store.disk
        counted = by_model.get("disk", Counter()).total()
        return Accounts(
            models=_accounts_of(models, self._models, by_model),
            tenants=_accounts_of(tenants, self._tenants, by_tenant),
            uncounted_bytes=max(disk.index.total - counted, 0) if disk else 0,
        )

    def _largest_tenants(self, sizes: Iterable[Counter[str]]) -> list[str]:
        sums = self._tenants.by_name
        largest = nlargest(
            LISTED, sums, key=lambda name: (sums[name].hit_tokens, sums[name].asked_tokens)
        )
        for in_tier in sizes:
            largest += [name for name, _ in in_tier.most_common(LISTED)]
        return largest


def _accounts_of(
    names: Iterable[str], traffic: TrafficSums, sizes: Mapping[str, Counter[str]]
) -> dict[str, Account]:
    """`sizes` has each tier's bytes by name."""
    accounts = {}
    for name in names:
        stored = {tier: by_name[name] for tier, by_name in sizes.items()}
        accounts[name] = Account(traffic.by_name.get(name, Traffic()), stored)
    return accounts
