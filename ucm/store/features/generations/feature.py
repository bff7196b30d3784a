"""Joins the list of generations to a store."""

from ucm.store import messages
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.session import IncomingCall
from ucm.store.features.generations.register import GenerationRegistry


class GenerationRecords:
    """Handles `messages.RegisterGeneration`."""

    def __init__(self, store: Dispatcher) -> None:
        self._registry = GenerationRegistry(store.tiers.disk_path, store.wake)
        store.register(messages.RegisterGeneration, self._handle)
        store.hooks.tick.add(self._registry.tick)

    def _handle(self, call: IncomingCall, message: messages.RegisterGeneration) -> None:
        self._registry.add(message.generation, call.reply)
