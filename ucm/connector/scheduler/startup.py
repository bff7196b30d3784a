"""Starts the scheduler side, while vLLM starts its engine."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from ucm import runtime
from ucm.connector import compat, support
from ucm.connector.keys.manager import KeyManager
from ucm.connector.keys.weights import Weights
from ucm.connector.layout.chunks import ChunkLayout, Rule
from ucm.connector.layout.groups import RankLayout, Unsupported, merge
from ucm.connector.patches.engine import Engine
from ucm.connector.scheduler.disagg import Handover
from ucm.connector.scheduler.events import EventsTracker
from ucm.connector.scheduler.jobs import TransferJobs
from ucm.connector.scheduler.load.choice import LoadChooser, Traits
from ucm.connector.scheduler.load.manager import LoadManager, LoadOptions
from ucm.connector.scheduler.load.speeds import Speeds
from ucm.connector.scheduler.readiness import Readiness
from ucm.connector.scheduler.save.block_refs import BlockRefs
from ucm.connector.scheduler.save.manager import SaveManager, SaveOptions
from ucm.connector.scheduler.save.planner import SavePlanner
from ucm.connector.scheduler.save.timers import SaveTimers
from ucm.connector.scheduler.scheduler import Scheduler
from ucm.connector.scheduler.state import RequestState, Status
from ucm.connector.scheduler.stats import StatsReporter
from ucm.connector.scheduler.store_link import Dialer, StoreLink
from ucm.monitor import Monitor
from ucm.settings import Settings
from ucm.store.catalog import label
from ucm.store.config import DeviceCache

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.kv_cache_interface import KVCacheConfig

log = logging.getLogger("vllm.ucm")

# vLLM's start-up waits at most so long for the store, and then for the hash of the weights, so that
# its first request finds UCM ready. What takes longer goes on beside the engine.
STORE_SECONDS = 10.0
HASH_SECONDS = 3.0
# The defaults of `sync_load_budget`. A CPU engine's copy takes the model's cores in either mode.
GPU_SYNC_SECONDS = 0.005
CPU_SYNC_SECONDS = 0.05


class Startup:
    """Begins what takes long: the store's start, and the hash of the weights."""

    def __init__(
        self,
        config: "VllmConfig",
        cache_config: "KVCacheConfig",
        settings: Settings,
        engine: Engine,
        monitor: Monitor,
    ) -> None:
        self._config, self._settings = config, settings
        self._engine, self._monitor = engine, monitor
        self._transfer_config = compat.transfer_config(config)
        self._groups = compat.cache_groups(config, cache_config)
        self._ranks = config.parallel_config.world_size
        recomputes = engine.recomputes_failed_loads
        self._why_no_sync = support.why_no_sync_loads(config, cache_config, recomputes)
        default = CPU_SYNC_SECONDS if compat.runs_on_cpu() else GPU_SYNC_SECONDS
        budget = default if settings.sync_load_budget is None else settings.sync_load_budget
        self.sync_budget = 0.0 if self._why_no_sync else budget  # Seconds in each step.
        device_cache = DeviceCache(*compat.device_cache(config, cache_config))
        engine_id = str(self._transfer_config.engine_id)
        self._dialer = Dialer(engine_id, settings, device_cache, engine.wake, monitor)
        self._weights = Weights(config, settings, engine)
        self._weights.loaded.add_done_callback(lambda _: engine.wake())

    def finish(self, manager: "KVCacheManager") -> Scheduler | None:
        """Call before the first step. None if the workers' caches cannot be served."""
        try:
            ranks: list[RankLayout] = self._engine.on_connectors("rank_layout")
            layout = self._lay_out(ranks, manager)
            scheduler = self._assemble(layout, manager)
            self._connect(scheduler)
        except Exception as error:  # The engine can run without UCM.
            is_bug = not isinstance(error, Unsupported)
            log.warning("UCM caches nothing: %s", error, exc_info=is_bug)
            self._dialer.close()
            return None
        if not scheduler.readiness.declined:
            budget, why_none = self.sync_budget, self._why_no_sync or "sync_load_budget is 0"
            awaited = " and ".join(scheduler.readiness.awaited())
            log.info(
                "UCM is on: %s, %s kernel, chunks of %d tokens (%s), synchronous loads: %s, "
                "patches: %s; %s",
                self._dialer.description,
                ranks[0].kernel,
                layout.chunk,
                ", ".join(group.encoding for group in layout.groups),
                f"up to {budget * 1000:g} ms a step" if budget else f"off ({why_none})",
                ", ".join(self._engine.patches),
                f"it still waits for {awaited}" if awaited else "ready",
            )
        return scheduler

    def _lay_out(self, ranks: list[RankLayout], manager: "KVCacheManager") -> ChunkLayout:
        if len(ranks) != self._ranks:
            reason = "this model runner does not hand its KV cache to a connector"
            raise Unsupported(next(iter(self._engine.on_connectors("why_declined")), reason))
        groups, rules = merge(ranks), []
        singles = manager.coordinator.single_type_managers
        for group, theirs, single in zip(groups, self._groups, singles, strict=True):
            if theirs.cached and not group.layers:
                raise Unsupported("a cache group has no layer with a cache of its own")
            kind = type(single).__name__
            traits = (kind in support.STATES, kind in support.DRAFT_WINDOWS, theirs.replay_tokens)
            rules.append(Rule(compat.skipped_tokens(single), *traits))
        # vLLM does not zero a block that is loaded, and a tail would leave old bytes behind it.
        tails = not compat.zeroes_blocks(manager.kv_cache_config)
        lookahead = compat.drafts(self._config).lookahead
        return ChunkLayout(groups, rules, self._settings, lookahead, tails)

    def _assemble(self, layout: ChunkLayout, manager: "KVCacheManager") -> Scheduler:
        config, settings, monitor = self._config, self._settings, self._monitor
        states: dict[str, RequestState] = {}
        census: Counter[Status] = Counter()
        decode_tokens = 1 + compat.drafts(config).tokens
        keys = KeyManager(config, settings.namespace, layout, self._weights, monitor)
        jobs, speeds = TransferJobs(self._ranks, self._engine), Speeds()
        link = StoreLink(self._dialer, jobs, tuple(layout.groups), speeds, monitor)
        readiness = Readiness(link, keys, monitor)
        handover = Handover(str(self._transfer_config.kv_role), monitor)
        has_events = layout.full and compat.publishes_events(config)
        events = EventsTracker(layout, manager) if has_events else None

        seats = config.scheduler_config.max_num_seqs
        traits = Traits(self.sync_budget, compat.async_load_steps(config), seats)
        chooser = LoadChooser(traits, speeds, states, census)
        drafts = [manager.coordinator.single_type_managers[group] for group in layout.drafts]
        streams = self._engine.recomputes_failed_loads
        load_options = LoadOptions(settings.load_timeout, streams, drafts)
        loads = LoadManager(layout, keys, link, jobs, speeds, chooser, load_options, monitor)

        names = {"model": config.model_config.served_model_name, "namespace": settings.namespace}
        labels = {name: label(str(text)) for name, text in names.items()}
        save_options = SaveOptions(labels, handover.publishes, events.add if events else None)
        refs = BlockRefs(manager.block_pool)
        saves = SaveManager(layout, link, jobs, refs, keys.extra_keys, save_options, monitor)

        exports = compat.EXPORTS_METRICS and self._engine.logs_stats
        return Scheduler(
            manager=manager,
            states=states,
            census=census,
            keys=keys,
            link=link,
            readiness=readiness,
            jobs=jobs,
            speeds=speeds,
            loads=loads,
            timers=SaveTimers(),
            planner=SavePlanner(layout, manager, refs, saves, has_drafts=decode_tokens > 1),
            saves=saves,
            handover=handover,
            events=events,
            stats=StatsReporter(link, readiness, monitor, exports),
            monitor=monitor,
            decode_tokens=decode_tokens,
            replay_tokens=layout.replay,
        )

    def _connect(self, scheduler: Scheduler) -> None:
        """Have the workers map the pool, unless the store takes too long to start."""
        _await(lambda: self._dialer.is_due, STORE_SECONDS)
        _await(self._weights.loaded.done, HASH_SECONDS)
        scheduler.readiness.check()
        if not scheduler.readiness.declined:
            scheduler.link.renew()
        while scheduler.jobs.unsent:
            scheduler.jobs.exchange(scheduler.jobs.take(), drain=True)


def _await(condition: Callable[[], bool], seconds: float) -> None:
    deadline = runtime.now() + seconds
    while not condition() and runtime.now() < deadline:
        runtime.sleep(0.005)
