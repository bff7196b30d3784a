"""Gives requests their keys, and knows when what vLLM computes for one cannot be trusted."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ucm.connector.keys import hashing
from ucm.connector.keys.extra_keys import ExtraKeys, ExtraKeysReader
from ucm.connector.keys.generation import list_fields
from ucm.connector.keys.harmless import normalised_config, whole_descriptions
from ucm.connector.keys.identity import canonical, describe_engine
from ucm.connector.keys.weight_files import with_own_loader
from ucm.connector.keys.weights import Weights
from ucm.connector.layout.chunks import ChunkLayout
from ucm.monitor import Monitor
from ucm.store.catalog import label
from ucm.store.generation import Generation

if TYPE_CHECKING:
    from vllm.config import VllmConfig

log = logging.getLogger("vllm.ucm")


@dataclass
class VllmCache:
    """Tracks one of vLLM's own caches, whose contents vLLM keeps when the weights change."""

    used: bool = False  # True if vLLM has used the cache since it was last emptied.
    stale: bool = False  # True if the cache may hold what other weights have computed.

    def mark_stale(self) -> None:
        """Note that the weights have changed. An empty cache cannot become stale."""
        if self.used:
            self.stale = True

    def emptied(self) -> None:
        self.used = False
        self.stale = False


@dataclass(eq=False)
class OtherRoot:
    """A root under which this engine reads chunks, but never writes any."""

    root: bytes
    fruitless: int = 0  # The number of lookups since one last found a chunk under this root.


class KeyManager:
    """Holds the root of an engine's keys, and replaces it when the weights change.

    `namespace` is the operator's setting that keeps otherwise equal engines apart.
    """

    def __init__(
        self,
        config: "VllmConfig",
        namespace: str,
        layout: ChunkLayout,
        weights: Weights,
        monitor: Monitor,
    ) -> None:
        self.weights = weights
        self.extra_keys = ExtraKeysReader(config, monitor)
        self.root: bytes | None = None  # This is None while the weights are being hashed.
        self.other_roots: list[OtherRoot] = []
        self.generation: Generation | None = None  # This describes the engine's first root.
        self.prefix_cache = VllmCache()
        self.encoder_cache = VllmCache()
        self._afresh = False  # True from `start_afresh` until `changed` has reported it.
        self._config = config
        self._namespace = namespace
        self._layout = layout
        self._monitor = monitor

    def find_root(self) -> None:
        """Compute the roots, unless the weights are still being hashed.

        Raises Unkeyable or OSError if the weights could not be hashed.
        """
        weights = self.weights.name()
        if not weights:
            return
        config = self._config
        layout = self._layout
        described = describe_engine(
            config, layout.groups, layout.chunk, self._namespace, self.weights.variables
        )
        has_states = bool(layout.states)
        normalised = normalised_config(described, config, has_states)
        root = hashing.root_of(canonical(normalised), weights)
        others = dict.fromkeys(
            hashing.root_of(whole, name)
            for name in (with_own_loader(weights, config), weights)
            for whole in whole_descriptions(described, config, has_states)
        )
        self.root = root
        self.other_roots = [OtherRoot(each) for each in others if each != root]
        if not self.generation:
            roots = [each.hex() for each in dict.fromkeys([root, *others])]
            model = label(str(config.model_config.served_model_name))
            fields = list_fields(normalised, weights, layout.groups)
            self.generation = Generation(roots, model, fields)

    def resume_after_idling(self) -> None:
        """Call this when a request arrives at an idle engine.

        A trainer may have written to the weights meanwhile, through shared memory. With prefix
        caching it has to reset that cache, which UCM sees. Without, it need not tell vLLM anything.
        """
        if self.weights.are_exposed and not self._config.cache_config.enable_prefix_caching:
            self.weights.mark_stale()

    def start_afresh(self) -> None:
        """Switch to keys that no chunk has. Other engines keep theirs, so nothing is deleted."""
        self.weights.begin_epoch()
        self._afresh = True

    def new_chain(self, root: bytes, tokens: Sequence[int], extra_keys: ExtraKeys) -> hashing.Chain:
        """Return the chain of keys for a request with these tokens and extras."""
        layout = self._layout
        return hashing.Chain(root, tokens, extra_keys.marks, layout.chunk, layout.lookahead)

    def trusts_caches(self, reuses_device: bool, has_media: bool) -> bool:
        """Return whether all that vLLM's own caches give a request comes from the present weights.

        `reuses_device` says that the request has a hit in vLLM's prefix cache.
        """
        if has_media:
            self.encoder_cache.used = True
        if has_media and self.encoder_cache.stale:
            return self._distrust()
        return not (reuses_device and self.prefix_cache.stale)

    def trusts_names(self, extra_keys: ExtraKeys, reuses_device: bool) -> bool:
        """Return whether vLLM's names for a request's media and adapter are unambiguous.

        A name is ambiguous if it has ever stood for other content. `reuses_device` says that the
        request has a hit in vLLM's prefix cache. Only then does the adapter's name matter.
        """
        ambiguous = self.extra_keys.ambiguous
        if any(map(ambiguous, extra_keys.media_names)):
            return self._distrust()
        if reuses_device and ambiguous(extra_keys.adapter_name):
            return self._distrust()
        return True

    def changed(self) -> bool:
        """Return True once for each change of the keys. No earlier chain may be used after that."""
        if self.weights.changed():
            log.info("UCM uses new keys: the weights have changed")
            self.prefix_cache.mark_stale()
            self.encoder_cache.mark_stale()
        elif self._afresh:
            log.info("UCM uses new keys: its cache was reset")
        else:
            return False
        self.root = None
        self._afresh = False
        return True

    def _distrust(self) -> bool:
        self._monitor.note("doubted_saves", "saves no request that vLLM may serve from stale KV")
        return False
