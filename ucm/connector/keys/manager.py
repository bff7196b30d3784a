"""Gives requests their keys, and knows when what vLLM computes for one cannot be trusted."""

import logging
from typing import Any

from ucm.connector.keys import hashing
from ucm.connector.keys.extra_keys import ExtraKeysReader
from ucm.connector.keys.identity import describe_engine
from ucm.connector.keys.weights import Weights
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.patches.engine import Engine
from ucm.connector.scheduler.state import RequestState
from ucm.monitor import Monitor
from ucm.settings import Settings

log = logging.getLogger("vllm.ucm")


class KeyManager:
    def __init__(
        self, config: Any, settings: Settings, engine: Engine | None, monitor: Monitor
    ) -> None:
        self.weights = Weights(config, settings, engine)
        self.extra_keys = ExtraKeysReader(config, monitor)
        self.root: bytes | None = None
        self.device_used = False  # Since vLLM's prefix cache was last emptied.
        self._device_stale = False  # It may hold KV of other weights.
        self._weights_changed = False
        self._config, self._namespace, self._monitor = config, settings.namespace, monitor

    def find_root(self, layout: ChunkLayout) -> None:
        """Unless the weights are still being hashed. Raises Unkeyable or OSError."""
        if weights := self.weights.name():
            engine = describe_engine(self._config, layout.groups, layout.chunk, self._namespace)
            self.root = hashing.root_of(engine, weights)

    def give_chain(self, state: RequestState, layout: ChunkLayout) -> bool:
        """False while its content is being hashed."""
        if not state.chain and state.extra_keys.done():
            assert self.root
            tokens, marks = state.request.all_token_ids, state.extra_keys.result().marks
            state.chain = hashing.Chain(self.root, tokens, marks, layout.chunk, layout.lookahead)
        return state.chain is not None

    def begin(self, state: RequestState, start: int) -> None:
        """The request runs for the first time, or resumes, at this token."""
        state.began = start
        if self._device_stale and state.reuses_device:
            state.saving = False

    def may_save(self, state: RequestState, layout: ChunkLayout) -> bool:
        if not state.saving or not self.give_chain(state, layout):
            return False
        extra_keys, ambiguous = state.extra_keys.result(), self.extra_keys.ambiguous
        # Emptying vLLM's prefix cache leaves its cache of encoded media as it was.
        stale_media = any(
            self._weights_changed or ambiguous(name) for name in extra_keys.media_names
        )
        if stale_media or (ambiguous(extra_keys.adapter_name) and state.reuses_device):
            state.saving = False
            self._monitor.note(
                "doubted_saves", "saves no request that vLLM may serve from stale KV"
            )
        return state.saving

    def changed(self) -> bool:
        """Tells once of each change of the weights. No chain from before may be used then."""
        if not self.weights.changed():
            return False
        log.info("UCM uses new keys: the weights have changed")
        self.root, self._weights_changed = None, True
        self.doubt_device()
        return True

    def doubt_device(self) -> None:
        self._device_stale |= self.device_used

    def device_emptied(self, has_requests: bool) -> None:
        self.device_used = self._device_stale = False
        if not has_requests:
            self.extra_keys.forget_adapter_names()
