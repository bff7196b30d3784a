"""Starts the scheduler side, while vLLM starts its engine."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ucm import runtime
from ucm.connector import compat, support
from ucm.connector.features.audit.audit import AuditOptions, Auditor
from ucm.connector.features.audit.comparisons import Comparisons
from ucm.connector.features.audit.earlier import EarlierGeneration
from ucm.connector.features.audit.registration import GenerationRegistration
from ucm.connector.features.disagg import Handover
from ucm.connector.features.events.tracker import EventsTracker
from ucm.connector.features.explain.token_stats import TokenStats
from ucm.connector.features.hints import HintReader
from ucm.connector.features.multihost import relayed
from ucm.connector.features.multihost.weights import HostWeights
from ucm.connector.features.trace import Recorder, TraceFile
from ucm.connector.keys.manager import KeyManager
from ucm.connector.keys.weights import Weights
from ucm.connector.layout.chunks import ChunkLayout, Rule
from ucm.connector.layout.groups import Rank, RankLayout, Unsupported, merge
from ucm.connector.local_store import LocalStore
from ucm.connector.patches import rollback
from ucm.connector.patches.engine import Engine
from ucm.connector.scheduler.jobs import TransferJobs
from ucm.connector.scheduler.load.choice import LoadChooser, Traits
from ucm.connector.scheduler.load.manager import LoadManager, LoadOptions
from ucm.connector.scheduler.load.speeds import Speeds
from ucm.connector.scheduler.readiness import Readiness
from ucm.connector.scheduler.save.block_refs import BlockRefs
from ucm.connector.scheduler.save.manager import SaveManager, SaveOptions
from ucm.connector.scheduler.save.planner import SavePlanner
from ucm.connector.scheduler.save.recent import RecentSaves
from ucm.connector.scheduler.save.timers import SaveTimers
from ucm.connector.scheduler.scheduler import Scheduler
from ucm.connector.scheduler.state import RequestState, Status
from ucm.connector.scheduler.stats import StatsReporter
from ucm.connector.scheduler.store_link import Dialer, StoreLink
from ucm.monitor import Monitor
from ucm.settings import Settings
from ucm.store import host
from ucm.store.catalog import label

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
        self._names_blocks = support.handles_invalid_blocks(self._groups, recomputes)
        default = CPU_SYNC_SECONDS if compat.runs_on_cpu() else GPU_SYNC_SECONDS
        budget = default if settings.sync_load_budget is None else settings.sync_load_budget
        self._why_no_sync = self._prepare_sync_loads() if budget else "sync_load_budget is 0"
        self.sync_budget = 0.0 if self._why_no_sync else budget  # Seconds in each step.
        self._engine_id = str(self._transfer_config.engine_id)
        path = settings.trace_path
        self._trace = TraceFile(path, settings.trace_size) if path else None
        store = LocalStore(config, cache_config, settings, self._engine_id)
        self._dialer = Dialer(partial(runtime.spawn, store.connect), engine.wake, monitor)
        self._description = store.description
        self._weights = Weights(config, settings, engine)
        self._weights.loaded.add_done_callback(lambda _: engine.wake())

    def finish(self, manager: "KVCacheManager") -> Scheduler | None:
        """Call before the first step. None if the workers' caches cannot be served."""
        try:
            ranks: list[RankLayout] = self._engine.on_connectors("rank_layout")
            layout = self._lay_out(ranks, manager)
            scheduler = self._assemble(layout, ranks, manager)
            self._connect(scheduler)
        except Exception as error:  # The engine can run without UCM.
            is_bug = not isinstance(error, Unsupported)
            log.warning("UCM caches nothing: %s", error, exc_info=is_bug)
            self._dialer.close()
            return None
        if not scheduler.readiness.declined:
            budget = self.sync_budget
            awaited = " and ".join(scheduler.readiness.awaited())
            log.info(
                "UCM is on: %s, %s kernel, chunks of %d tokens (%s), synchronous loads: %s, "
                "patches: %s; %s",
                self._description,
                ranks[0].kernel,
                layout.chunk,
                ", ".join(group.encoding for group in layout.groups),
                f"up to {budget * 1000:g} ms a step" if budget else f"off ({self._why_no_sync})",
                ", ".join(self._engine.patches),
                f"it still waits for {awaited}" if awaited else "ready",
            )
        return scheduler

    def _prepare_sync_loads(self) -> str | None:
        """Returns why this engine can have none."""
        if reason := support.why_no_sync_loads():
            return reason
        if not self._names_blocks:
            try:
                rollback.roll_back_void_steps(self._engine)
            except Unsupported:
                return "UCM could not undo a step of this scheduler"
        return None

    def _lay_out(self, ranks: list[RankLayout], manager: "KVCacheManager") -> ChunkLayout:
        if len(ranks) != self._ranks:
            reason = "this model runner does not hand its KV cache to UCM"
            raise Unsupported(next(iter(self._engine.on_connectors("why_declined")), reason))
        groups, rules = merge(ranks), []
        singles = manager.coordinator.single_type_managers
        for group, theirs, single in zip(groups, self._groups, singles, strict=True):
            if theirs.cached and not group.layers:
                raise Unsupported("a cache group has no layer with a cache of its own")
            if theirs.dcp > 1 and single.block_size != group.block_tokens:
                raise Unsupported("UCM does not know this vLLM's blocks under context parallelism")
            kind = type(single).__name__
            traits = (kind in support.STATES, kind in support.DRAFT_WINDOWS, theirs.replay_tokens)
            rules.append(Rule(compat.skipped_tokens(single), *traits))
        # vLLM does not zero a block that is loaded, and a tail would leave old bytes behind it.
        tails = not compat.zeroes_blocks(manager.kv_cache_config)
        lookahead = compat.drafts(self._config).lookahead
        return ChunkLayout(groups, rules, self._settings, lookahead, tails)

    def _assemble(
        self, layout: ChunkLayout, ranks: list[RankLayout], manager: "KVCacheManager"
    ) -> Scheduler:
        config, settings, monitor = self._config, self._settings, self._monitor
        states: dict[str, RequestState] = {}
        status_counts: Counter[Status] = Counter()
        decode_tokens = 1 + compat.drafts(config).tokens
        keys = KeyManager(config, settings.namespace, layout, self._weights, monitor)
        jobs, speeds = TransferJobs(self._ranks, self._engine), Speeds()
        names = {"model": config.model_config.served_model_name, "namespace": settings.namespace}
        labels = {name: label(str(text)) for name, text in names.items()}
        relays = _find_relays(ranks)
        dialers = self._dial_hosts(ranks, relays, jobs)
        link = StoreLink(dialers, jobs, tuple(layout.groups), ranks, labels, speeds, monitor)
        readiness = Readiness(link, keys, HostWeights(relays, jobs, self._engine.wake), monitor)
        role = str(self._transfer_config.kv_role)
        handover = Handover(role, self._engine.has_other_connectors, monitor)
        has_events = layout.full and compat.publishes_events(config)
        events = EventsTracker(layout, manager) if has_events else None

        # A MultiConnector may hold several of these connectors.
        connectors = vars(manager).setdefault("_ucm_connectors", {})
        connectors[self._engine.place] = states
        token_stats = TokenStats(layout, keys, link, connectors, labels["model"], monitor)

        refs, auditor = BlockRefs(manager.block_pool), None
        earlier = EarlierGeneration(settings.earlier_generation, keys, monitor)
        introduction = GenerationRegistration(
            keys, earlier.find if settings.earlier_generation else None
        )
        if settings.audit_rate or settings.earlier_generation:
            comparisons = Comparisons(layout, link, jobs, refs, settings.load_timeout)
            audit_options = AuditOptions(settings.audit_rate, has_drafts=decode_tokens > 1)
            auditor = Auditor(layout, link, comparisons, earlier, audit_options, monitor)

        seats = config.scheduler_config.max_num_seqs
        traits = Traits(self.sync_budget, compat.async_load_steps(config), seats)
        chooser = LoadChooser(traits, speeds, states, status_counts)
        drafts = [manager.coordinator.single_type_managers[group] for group in layout.drafts]
        streams = self._engine.recomputes_failed_loads
        donors = events.donors if events else None
        load_options = LoadOptions(
            timeout=settings.load_timeout,
            streams=streams,
            names_blocks=self._names_blocks,
            draft_windows=drafts,
            donors=donors,
            auditor=auditor,
        )
        loads = LoadManager(
            layout, keys, link, jobs, speeds, chooser, token_stats, load_options, monitor
        )

        recent = RecentSaves() if self._weights.shares_experts else None
        save_options = SaveOptions(
            labels, handover.publishes, events.add if events else None, recent
        )
        saves = SaveManager(layout, link, jobs, refs, keys.extra_keys, save_options, monitor)

        on_computed = auditor.computed if auditor else None
        exports = compat.EXPORTS_METRICS and self._engine.logs_stats
        return Scheduler(
            manager=manager,
            states=states,
            status_counts=status_counts,
            layout=layout,
            keys=keys,
            hints=HintReader(settings.namespace, monitor),
            link=link,
            readiness=readiness,
            jobs=jobs,
            speeds=speeds,
            loads=loads,
            timers=SaveTimers(),
            planner=SavePlanner(layout, manager, refs, saves, decode_tokens > 1, on_computed),
            saves=saves,
            handover=handover,
            events=events,
            token_stats=token_stats,
            introduction=introduction,
            auditor=auditor,
            recorder=Recorder(self._trace, layout, monitor) if self._trace else None,
            stats=StatsReporter(link, readiness, monitor, exports),
            monitor=monitor,
            decode_tokens=decode_tokens,
        )

    def _dial_hosts(
        self, ranks: list[RankLayout], relays: list[Rank], jobs: TransferJobs
    ) -> dict[str, Dialer]:
        dialers = {host.identity(): self._dialer}
        # Ray may place all ranks elsewhere.
        if not any(each.rank.host in dialers for each in ranks):
            dialers.popitem()[1].close()
        for rank in relays:
            dial = partial(relayed.dial, jobs, rank, self._engine_id)
            dialers[rank.host] = Dialer(dial, self._engine.wake, self._monitor)
        return dialers

    def _connect(self, scheduler: Scheduler) -> None:
        """Have the workers map the pools, unless a store takes too long to start."""
        jobs, readiness = scheduler.jobs, scheduler.readiness

        def is_hashed() -> bool:
            if any(jobs):  # Those of other hosts.
                jobs.exchange(jobs.take(), drain=True)
            readiness.check()
            return bool(scheduler.keys.root or readiness.declined)

        _await(lambda: self._dialer.is_due, STORE_SECONDS)
        _await(is_hashed, HASH_SECONDS)
        if not readiness.declined:
            scheduler.link.renew()
        while jobs.unsent:
            jobs.exchange(jobs.take(), drain=True)
        scheduler.introduction.step(scheduler.link.ready)


def _find_relays(ranks: list[RankLayout]) -> list[Rank]:
    """The lowest rank of each host but this one."""
    lowest: dict[str, Rank] = {}
    for each in ranks:
        lowest.setdefault(each.rank.host, each.rank)
    lowest.pop(host.identity(), None)
    if lowest and compat.IS_LEGACY:
        raise Unsupported("an engine over several hosts needs vLLM 0.32 or newer")
    return list(lowest.values())


def _await(condition: Callable[[], bool], seconds: float) -> None:
    deadline = runtime.now() + seconds
    while not condition() and runtime.now() < deadline:
        runtime.sleep(0.005)
