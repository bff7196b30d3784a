"""Names the weights that the engine runs now, which need not be those that it loaded."""

import secrets
from concurrent.futures import Future
from typing import TYPE_CHECKING

import vllm
import xxhash

from ucm import runtime
from ucm.connector.keys.file_digests import Unkeyable
from ucm.connector.keys.identity import digest_weights
from ucm.connector.keys.memos import shared_folder
from ucm.connector.keys.weight_checksum import Survey, survey_weights
from ucm.connector.patches.engine import Engine
from ucm.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Weights:
    """The name is that of the loaded files, plus checksums of the live weights once these differ
    from what was loaded. Where a change might not show in the checksums, a random epoch is added,
    which no other engine shares."""

    def __init__(self, config: "VllmConfig", settings: Settings, engine: Engine) -> None:
        self._engine = engine
        self.shares_experts = _shares_experts(config)
        self._misses_calls = self.shares_experts and _ranks_are_called_apart(config)
        self._first = self._live = self._survey()
        self._doubted = self._called = False
        self.variables = self._first.variables
        # Whether code of the engine's user has run in the workers, and may have kept the weights.
        self.are_exposed = bool(getattr(config.parallel_config, "worker_extension_cls", ""))
        # A rank that joins a running engine gets the others' weights, which may have been updated.
        joins = getattr(vllm.envs, "VLLM_ELASTIC_EP_SCALE_UP_LAUNCH", False)
        self._epoch = secrets.token_hex(16) if joins else ""
        self.loaded: Future[str] = Future()  # The name of the weights that vLLM loaded.
        if settings.model_id:
            self.loaded.set_result(name_loaded(config, settings))
        elif self._first.elsewhere:
            self.loaded.set_exception(Unkeyable("the model reads weights from other folders"))
        else:
            self.loaded = runtime.spawn(lambda: name_loaded(config, settings))

    def name(self) -> str | None:
        """None while the files are being hashed. Raises Unkeyable or OSError if that failed."""
        if not self.loaded.done():
            return None
        changes = self._live.digests() if self._live.differs_from(self._first) else []
        return f"{changes}{self._epoch} {self.loaded.result()}"

    def mark_stale(self, called: bool = False) -> None:
        """The weights may have changed: there was a cache reset, a pause or a sleep, or, with
        `called`, the workers ran code that the engine's user chose."""
        self._doubted = True
        self._called |= called
        self.are_exposed |= called

    def begin_epoch(self) -> None:
        self._epoch = secrets.token_hex(16)

    def changed(self) -> bool:
        """Settles any doubt, and tells once of each change."""
        if not self._doubted:
            return False
        before, self._live = self._live, self._survey()
        seen = self._live.differs_from(before)
        if self.shares_experts:
            # The ranks doubt at different times, so they cannot compare their checksums.
            unseen = seen or self._called or self._misses_calls
        else:
            unseen = self._called and self._live.hidden
        if unseen:
            self.begin_epoch()
        self._doubted = self._called = False
        return seen or unseen

    def _survey(self) -> "_LiveWeights":
        return _LiveWeights(self._engine.on_workers(survey_weights))


def name_loaded(config: "VllmConfig", settings: Settings) -> str:
    """Of the weights that vLLM has loaded on this host. It may read all of their files."""
    if settings.model_id:
        return f"model_id {settings.model_id}"
    return f"files {digest_weights(config, shared_folder(settings))}"


class _LiveWeights:
    """The surveys of all of this engine's workers, taken together."""

    def __init__(self, surveys: list[Survey]) -> None:
        self.hidden = any(survey["hidden"] for survey in surveys)
        self.elsewhere = any(survey["elsewhere"] for survey in surveys)
        self.variables = _merge_variables([survey["variables"] for survey in surveys])
        self._by_worker = [survey["digest"] for survey in surveys]
        self._experts: dict[str, set[str]] = {}  # One digest each, unless its replicas differ.
        for survey in surveys:
            for name, digest in survey["experts"]:
                self._experts.setdefault(name, set()).add(digest)

    def differs_from(self, other: "_LiveWeights") -> bool:
        """An expert that only one of the two has was moved to or from a data-parallel rank."""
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
    """Hosts may differ in a variable. It then gets all their values, with "" for unset."""
    names = {name for variables in by_worker for name in variables}
    values = {name: {variables.get(name, "") for variables in by_worker} for name in names}
    return {name: " | ".join(sorted(each)) for name, each in values.items()}


def _shares_experts(config: "VllmConfig") -> bool:
    """Whether this engine's KV depends on weights that only other data-parallel ranks hold. vLLM
    spreads a model's experts over those ranks even without expert parallelism."""
    parallel = config.parallel_config
    several = parallel.data_parallel_size > 1 or getattr(parallel, "enable_elastic_ep", False)
    return several and getattr(config.model_config, "is_moe", True)


def _ranks_are_called_apart(config: "VllmConfig") -> bool:
    """Whether the data-parallel ranks have several front ends, so that a call may reach only some:
    behind an outside load balancer, or offline, where each rank is an `LLM` of its own."""
    modes = ("data_parallel_external_lb", "data_parallel_hybrid_lb")
    return vllm.envs.VLLM_DP_SIZE > 1 or any(
        getattr(config.parallel_config, mode, False) for mode in modes
    )
