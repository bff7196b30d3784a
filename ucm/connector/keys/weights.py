"""Names the weights that the engine runs now, which need not be those that it loaded."""

import secrets
from concurrent.futures import Future
from typing import TYPE_CHECKING

import vllm
import xxhash

from ucm import runtime
from ucm.connector.keys.file_digests import Unkeyable
from ucm.connector.keys.memos import shared_folder
from ucm.connector.keys.weight_checksum import WeightChecksum, checksum_weights
from ucm.connector.keys.weight_files import digest_weights
from ucm.connector.patches.engine import Engine
from ucm.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Weights:
    """Keeps the name of the engine's weights, which goes into the root of all keys.

    The name is a digest of the loaded files, plus checksums of the live weights once these differ
    from what was loaded. Where a change might not show in the checksums, a random *epoch* is added,
    which no other engine has.
    """

    def __init__(self, config: "VllmConfig", settings: Settings, engine: Engine) -> None:
        self._engine = engine
        self.spreads_experts = _spreads_experts(config)
        # If this is true, another rank's experts may change without any call reaching this rank.
        self._misses_calls = self.spreads_experts and _ranks_are_called_apart(config)
        self._first = self._checksum()
        self._live = self._first
        self._stale = False  # True if `_live` must be computed again.
        self._called = False  # True if the workers have run the user's code since `_live`.
        self.variables = self._first.variables
        # This is true once the user's code has run in the workers. It may have kept a reference to
        # the weights, through which they can change at any time.
        self.are_exposed = bool(getattr(config.parallel_config, "worker_extension_cls", ""))
        # A rank that joins a running engine gets the others' weights, which may have been updated.
        joins = getattr(vllm.envs, "VLLM_ELASTIC_EP_SCALE_UP_LAUNCH", False)
        self._epoch = secrets.token_hex(16) if joins else ""
        self.loaded: Future[str] = Future()  # This gives the name of the weights that vLLM loaded.
        if settings.model_id:
            self.loaded.set_result(name_loaded(config, settings))
        elif self._first.elsewhere:
            self.loaded.set_exception(Unkeyable("the model reads weights from other folders"))
        else:
            self.loaded = runtime.spawn(lambda: name_loaded(config, settings))

    def name(self) -> str | None:
        """Return the name, or None while files are being hashed.

        Raises Unkeyable or OSError if hashing has failed.
        """
        if not self.loaded.done():
            return None
        changes = self._live.digests() if self._live.differs_from(self._first) else []
        return f"{changes}{self._epoch} {self.loaded.result()}"

    def mark_stale(self, called: bool = False) -> None:
        """Note that the weights may have changed, so that `changed` checks them again.

        That is so after a cache reset, a pause or a sleep. `called` says that the workers have run
        code that the engine's user chose.
        """
        self._stale = True
        if called:
            self._called = True
            self.are_exposed = True

    def begin_epoch(self) -> None:
        """Give the weights a name that no engine has used before."""
        self._epoch = secrets.token_hex(16)

    def changed(self) -> bool:
        """Check the weights if they are marked stale. Returns True once for each change."""
        if not self._stale:
            return False
        before = self._live
        self._live = self._checksum()
        differs = self._live.differs_from(before)
        if self.spreads_experts:
            # Each data-parallel rank checks at another time, so they cannot compare checksums.
            needs_epoch = differs or self._called or self._misses_calls
        else:
            needs_epoch = self._called and self._live.hidden
        if needs_epoch:
            self.begin_epoch()
        self._stale = False
        self._called = False
        return differs or needs_epoch

    def _checksum(self) -> "_LiveWeights":
        return _LiveWeights(self._engine.on_workers(checksum_weights))


def name_loaded(config: "VllmConfig", settings: Settings) -> str:
    """Name the weights that vLLM has loaded on this host. This may read all of their files."""
    if settings.model_id:
        return f"model_id {settings.model_id}"
    return f"files {digest_weights(config, shared_folder(settings))}"


class _LiveWeights:
    """The weight checksums of all of this engine's workers, taken together."""

    def __init__(self, checksums: list[WeightChecksum]) -> None:
        self.hidden = any(checksum["hidden"] for checksum in checksums)
        self.elsewhere = any(checksum["elsewhere"] for checksum in checksums)
        self.variables = _merge_variables([checksum["variables"] for checksum in checksums])
        self._by_worker = [checksum["digest"] for checksum in checksums]
        # Each expert has one digest here, unless its replicas differ.
        self._experts: dict[str, set[str]] = {}
        for checksum in checksums:
            for name, digest in checksum["experts"]:
                self._experts.setdefault(name, set()).add(digest)

    def differs_from(self, other: "_LiveWeights") -> bool:
        # An expert that only one side has was moved to or from another data-parallel rank, which
        # does not change the weights.
        in_both = self._experts.keys() & other._experts.keys()
        return self._by_worker != other._by_worker or any(
            self._experts[name] != other._experts[name] for name in in_both
        )

    def digests(self) -> list[str]:
        if not self._experts:
            return self._by_worker
        experts = sorted((name, sorted(digests)) for name, digests in self._experts.items())
        return [*self._by_worker, xxhash.xxh3_128_hexdigest(repr(experts).encode())]


def _merge_variables(by_worker: list[dict[str, str]]) -> dict[str, str]:
    """Merge the workers' variables. One that differs gets all of its values, with "" for unset."""
    names = {name for variables in by_worker for name in variables}
    values = {name: {variables.get(name, "") for variables in by_worker} for name in names}
    return {name: " | ".join(sorted(each)) for name, each in values.items()}


def _spreads_experts(config: "VllmConfig") -> bool:
    """Return whether this engine's KV depends on weights that only other data-parallel ranks hold.

    vLLM spreads a model's experts over those ranks even without expert parallelism.
    """
    parallel = config.parallel_config
    several = parallel.data_parallel_size > 1 or getattr(parallel, "enable_elastic_ep", False)
    return several and getattr(config.model_config, "is_moe", True)


def _ranks_are_called_apart(config: "VllmConfig") -> bool:
    """Return whether a call to the engine may reach only some of its data-parallel ranks.

    That is so when they have several front ends: behind an external load balancer, or offline,
    where each rank is an `LLM` of its own.
    """
    modes = ("data_parallel_external_lb", "data_parallel_hybrid_lb")
    return vllm.envs.VLLM_DP_SIZE > 1 or any(
        getattr(config.parallel_config, mode, False) for mode in modes
    )
