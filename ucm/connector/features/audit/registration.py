"""Tells the store of the engine's generation, and the operator how it differs from the last one."""

import logging
from collections.abc import Callable

from ucm.connector.keys.manager import KeyManager
from ucm.store import messages
from ucm.store.calls import Call, Caller
from ucm.store.features.generations.record import Generation

log = logging.getLogger("vllm.ucm")

# Takes the engine's generation and its model's others, or None if the store could not tell.
Listener = Callable[[Generation, list[Generation] | None], None]


class GenerationRegistration:
    """Once, for the weights that the engine started with. A trainer's updates would crowd out the
    records of all else."""

    def __init__(self, keys: KeyManager, listener: Listener | None) -> None:
        self.done = False
        self._keys, self._listener = keys, listener
        self._asked: tuple[Generation, Caller, Call[list[Generation]]] | None = None

    @property
    def waits(self) -> bool:
        return self._asked is not None

    def step(self, connection: Caller | None) -> None:
        if self._asked and self._asked[2].done:
            (own, asked, call), self._asked = self._asked, None
            if not (asked.lost or asked.silent):  # Otherwise the store is asked again.
                self.done = True
                _log_changes(own, call.result or [])
                if self._listener:
                    self._listener(own, call.result)
        if self.done or self._asked or not (self._keys.root and self._keys.generation):
            return
        generation = self._keys.generation
        if connection and not connection.silent:
            self._asked = (
                generation,
                connection,
                connection.ask(messages.RegisterGeneration(generation)),
            )


def _log_changes(own: Generation, related: list[Generation]) -> None:
    """Against the latest generation of the model, in this namespace if there is one."""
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
