"""Tells the store of the engine's generation, and the operator how it differs from the last one."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from ucm.connector.keys.manager import KeyManager
from ucm.connector.scheduler.load.search import Search
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import RequestState
from ucm.connector.scheduler.store_link import StoreLink
from ucm.store import messages
from ucm.store.calls import Call, Caller
from ucm.store.generation import Generation

log = logging.getLogger("vllm.ucm")

# Takes the engine's generation and its model's others, or None if the store could not tell.
Listener = Callable[[Generation, list[Generation] | None], None]


class _Registering(NamedTuple):
    """A registration that the store has not answered yet."""

    generation: Generation
    connection: Caller
    call: Call[list[Generation]]


class GenerationRegistration(Observer):
    """Registers the generation once, for the weights that the engine started with.

    Records of a trainer's many updates would crowd out all others.
    """

    def __init__(self, keys: KeyManager, link: StoreLink, listener: Listener | None) -> None:
        self._keys = keys
        self._link = link
        self._listener = listener
        self._done = False
        self._registering: _Registering | None = None

    def searching(self, state: RequestState, search: Search) -> None:
        self._advance()  # The answer may name an earlier generation that this search can use.

    def step(self, ready: bool, idle: bool) -> None:
        self._advance()

    def busy(self) -> bool:
        return self._registering is not None

    def recover(self) -> None:
        self._done = True
        self._registering = None

    def _advance(self) -> None:
        if self._registering and self._registering.call.done:
            own, asked, call = self._registering
            self._registering = None
            if not (asked.lost or asked.silent):  # Otherwise the store is asked again.
                self._done = True
                _log_changes(own, call.result or [])
                if self._listener:
                    self._listener(own, call.result)
        if self._done or self._registering:
            return
        generation = self._keys.generation
        connection = self._link.ready
        if self._keys.root and generation and connection and not connection.silent:
            call = connection.ask(messages.RegisterGeneration(generation))
            self._registering = _Registering(generation, connection, call)


def _log_changes(own: Generation, related: list[Generation]) -> None:
    """Log how `own` differs from the model's latest generation, in this namespace if it has one."""
    namespace = own.fields.get("namespace")
    peers = [each for each in related if each.fields.get("namespace") == namespace] or related
    if not peers or peers[0].name == own.name:
        return
    last = peers[0]
    is_new = all(each.name != own.name for each in related)
    log.warning(
        "UCM %s generation %s, and the chunks of this model's last one, %s, do not hit: they "
        "differ in %s",
        "begins" if is_new else "returns to",
        own.name,
        last.name,
        own.changes(last),
    )
