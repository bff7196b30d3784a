"""Gives requests their keys, and knows when what vLLM computes for one cannot be trusted."""

import logging
from typing import Any

from ucm.connector import keys
from ucm.connector.content import Contents
from ucm.connector.grid import Grid
from ucm.connector.identity import describe_engine
from ucm.connector.patches.engine import Engine
from ucm.connector.track import Track
from ucm.connector.weights import Weights
from ucm.monitor import Monitor
from ucm.settings import Settings

log = logging.getLogger("vllm.ucm")


class Keyring:
    def __init__(
        self, config: Any, settings: Settings, engine: Engine | None, monitor: Monitor
    ) -> None:
        self.weights = Weights(config, settings.model_id, engine)
        self.contents = Contents(config, monitor)
        self.root: bytes | None = None
        self.device_used = False  # Since vLLM's prefix cache was last emptied.
        self._device_stale = False  # It may hold KV of other weights.
        self._weights_changed = False
        self._config, self._namespace, self._monitor = config, settings.namespace, monitor

    def find_root(self, grid: Grid) -> None:
        """Unless the weights are still being hashed. Raises Unkeyable or OSError."""
        if weights := self.weights.name():
            engine = describe_engine(self._config, grid.groups, grid.chunk, self._namespace)
            self.root = keys.root_of(engine, weights)

    def give_chain(self, track: Track, grid: Grid) -> bool:
        """False while its content is being hashed."""
        if not track.chain and track.content.done():
            assert self.root
            tokens, marks = track.request.all_token_ids, track.content.result().marks
            track.chain = keys.Chain(self.root, tokens, marks, grid.chunk, grid.lookahead)
        return track.chain is not None

    def begin(self, track: Track, start: int) -> None:
        """The request runs for the first time, or resumes, at this token."""
        track.began = start
        if self._device_stale and track.reuses_device:
            track.saving = False

    def may_save(self, track: Track, grid: Grid) -> bool:
        if not track.saving or not self.give_chain(track, grid):
            return False
        content, ambiguous = track.content.result(), self.contents.ambiguous
        # Emptying vLLM's prefix cache leaves its cache of encoded media as it was.
        stale_media = any(self._weights_changed or ambiguous(name) for name in content.media_names)
        if stale_media or (ambiguous(content.adapter_name) and track.reuses_device):
            track.saving = False
            self._monitor.note(
                "doubted_saves", "saves no request that vLLM may serve from stale KV"
            )
        return track.saving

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
            self.contents.forget_adapter_names()
