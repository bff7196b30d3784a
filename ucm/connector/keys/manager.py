"""Gives requests their keys, and knows when what vLLM computes for one cannot be trusted."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ucm.connector.keys import hashing
from ucm.connector.keys.extra_keys import ExtraKeys, ExtraKeysReader
from ucm.connector.keys.generation import list_fields
from ucm.connector.keys.harmless import essence, whole_descriptions
from ucm.connector.keys.identity import canonical, describe_engine, with_own_loader
from ucm.connector.keys.weights import Weights
from ucm.connector.layout.chunks import ChunkLayout
from ucm.monitor import Monitor
from ucm.store.catalog import label
from ucm.store.features.generations.record import Generation

if TYPE_CHECKING:
    from vllm.config import VllmConfig

log = logging.getLogger("vllm.ucm")


@dataclass
class VllmCache:
    """One of vLLM's own caches. vLLM keeps what is in them when the weights change."""

    used: bool = False  # Since it was last emptied.
    stale: bool = False  # It may hold what other weights have computed.

    def mark_stale(self) -> None:
        self.stale |= self.used

    def emptied(self) -> None:
        self.used = self.stale = False


@dataclass(eq=False)
class OtherRoot:
    """Of keys that this engine reads, and never writes."""

    root: bytes
    fruitless: int = 0  # Lookups since one last found anything under it.


class KeyManager:
    def __init__(
        self,
        config: "VllmConfig",
        namespace: str,
        layout: ChunkLayout,
        weights: Weights,
        monitor: Monitor,
    ) -> None:
        self.weights, self.extra_keys = weights, ExtraKeysReader(config, monitor)
        self.root: bytes | None = None  # Of all keys. None while the weights are being hashed.
        self.other_roots: list[OtherRoot] = []
        self.generation: Generation | None = None  # That of its first root.
        self._afresh = False  # New keys have been asked for.
        self.prefix_cache, self.encoder_cache = VllmCache(), VllmCache()
        self._config, self._namespace = config, namespace
        self._layout, self._monitor = layout, monitor

    def find_root(self) -> None:
        """Unless the weights are still being hashed. Raises Unkeyable or OSError."""
        if not (weights := self.weights.name()):
            return
        config, layout = self._config, self._layout
        described = describe_engine(
            config, layout.groups, layout.chunk, self._namespace, self.weights.variables
        )
        engine = (described, config, bool(layout.states))
        root = hashing.root_of(canonical(essential := essence(*engine)), weights)
        others = dict.fromkeys(
            hashing.root_of(whole, name)
            for name in (with_own_loader(weights, config), weights)
            for whole in whole_descriptions(*engine)
        )
        self.root, self.other_roots = root, [OtherRoot(each) for each in others if each != root]
        if not self.generation:
            roots = [each.hex() for each in dict.fromkeys([root, *others])]
            model = label(str(config.model_config.served_model_name))
            fields = list_fields(essential, weights, layout.groups)
            self.generation = Generation(roots, model, fields)

    def resume_after_idling(self) -> None:
        """A request has arrived at an engine without any. A trainer may have written to the weights
        meanwhile, through shared memory. It has to reset a prefix cache, which UCM would see, but
        without one it need not tell vLLM anything."""
        if self.weights.are_exposed and not self._config.cache_config.enable_prefix_caching:
            self.weights.mark_stale()

    def start_afresh(self) -> None:
        """Take keys that no chunk has. Other engines keep theirs, so nothing is deleted."""
        self.weights.begin_epoch()
        self._afresh = True

    def new_chain(self, root: bytes, tokens: Sequence[int], extra_keys: ExtraKeys) -> hashing.Chain:
        layout = self._layout
        return hashing.Chain(root, tokens, extra_keys.marks, layout.chunk, layout.lookahead)

    def trusts_caches(self, reuses_device: bool, has_media: bool) -> bool:
        """Whether all that vLLM's own caches give a request now comes from the present weights."""
        self.encoder_cache.used |= has_media
        if has_media and self.encoder_cache.stale:
            return self._distrust()
        return not (reuses_device and self.prefix_cache.stale)

    def trusts_names(self, extra_keys: ExtraKeys, reuses_device: bool) -> bool:
        """Whether the names by which vLLM's own caches know a request's media and adapter have
        always stood for the same content."""
        ambiguous = self.extra_keys.ambiguous
        if any(map(ambiguous, extra_keys.media_names)):
            return self._distrust()
        return self._distrust() if reuses_device and ambiguous(extra_keys.adapter_name) else True

    def changed(self) -> bool:
        """Tells once of each change of the keys. No chain from before may be used then."""
        if self.weights.changed():
            log.info("UCM uses new keys: the weights have changed")
            self.prefix_cache.mark_stale()
            self.encoder_cache.mark_stale()
        elif self._afresh:
            log.info("UCM uses new keys: its cache was reset")
        else:
            return False
        self.root, self._afresh = None, False
        return True

    def _distrust(self) -> bool:
        self._monitor.note("doubted_saves", "saves no request that vLLM may serve from stale KV")
        return False
