"""Starts the scheduler side, while vLLM starts its engine.

This is the one place where the core and its features are put together. `_add_features` lists them.
"""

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
from ucm.connector.features.demand import DemandReporter
from ucm.connector.features.device_cache import DeviceCacheReporter
from ucm.connector.features.disagg import Decoder, Prefiller, PulledRequests
from ucm.connector.features.events.tracker import EventsTracker
from ucm.connector.features.explain.explainer import Explainer
from ucm.connector.features.fetch_ahead import AheadFetcher
from ucm.connector.features.hints import HintReader, SourceHints
from ucm.connector.features.multihost import relayed
from ucm.connector.features.multihost.topology import MultiHostTopology
from ucm.connector.features.multihost.weights import HostWeights
from ucm.connector.features.older_roots import OlderRoots
from ucm.connector.features.outcomes.reporter import EngineNames, OutcomeReporter, Publisher
from ucm.connector.features.outcomes.request_log import LogFile, RequestLog
from ucm.connector.features.pins import PinSender
from ucm.connector.features.receipts import Receipts
from ucm.connector.features.savings import SavedPrefill
from ucm.connector.features.tails import TurnReporter
from ucm.connector.features.trace import Recorder, TraceFile
from ucm.connector.features.traffic import TrafficReporter
from ucm.connector.keys.manager import KeyManager
from ucm.connector.keys.weights import Weights
from ucm.connector.layout.chunks import ChunkLayout, Rule
from ucm.connector.layout.groups import Rank, RankLayout, Unsupported, merge
from ucm.connector.local_store import LocalStore
from ucm.connector.patches import rollback
from ucm.connector.patches.engine import Engine
from ucm.connector.scheduler.dialer import Dialer
from ucm.connector.scheduler.jobs import TransferJobs
from ucm.connector.scheduler.load.choice import ChooserOptions, LoadChooser
from ucm.connector.scheduler.load.manager import LoadManager, LoadOptions
from ucm.connector.scheduler.load.speeds import Speeds
from ucm.connector.scheduler.observer import Observer, Observers
from ucm.connector.scheduler.readiness import Readiness
from ucm.connector.scheduler.save.block_refs import BlockRefs
from ucm.connector.scheduler.save.manager import SaveManager, SaveOptions
from ucm.connector.scheduler.save.planner import SavePlanner
from ucm.connector.scheduler.save.recent import RecentSaves
from ucm.connector.scheduler.save.timers import SaveTimers
from ucm.connector.scheduler.scheduler import Scheduler
from ucm.connector.scheduler.state import KVStatus, RequestState
from ucm.connector.scheduler.stats import StatsReporter
from ucm.connector.scheduler.store_link import StoreLink
from ucm.connector.scheduler.token_stats import TokenStats
from ucm.monitor import Monitor
from ucm.settings import Settings
from ucm.store import host
from ucm.store.catalog import label

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.kv_cache_interface import KVCacheConfig

log = logging.getLogger("vllm.ucm")

# vLLM's start-up waits at most this long for the store, and then for the hash of the weights, so
# that its first request finds UCM ready. What takes longer goes on beside the engine.
STORE_SECONDS = 10.0
HASH_SECONDS = 3.0
# The defaults of `sync_load_budget`. A CPU engine's copy takes the model's cores in either mode.
GPU_SYNC_SECONDS = 0.005
CPU_SYNC_SECONDS = 0.05


class Startup:
    """Begins at once what takes long: the store's start, and the hash of the weights.

    `finish` then builds the scheduler, once vLLM has its KV cache.
    """

    def __init__(
        self,
        config: "VllmConfig",
        cache_config: "KVCacheConfig",
        settings: Settings,
        engine: Engine,
        monitor: Monitor,
    ) -> None:
        self._config = config
        self._settings = settings
        self._engine = engine
        self._monitor = monitor
        self._transfer_config = compat.transfer_config(config)
        self._groups = compat.cache_groups(config, cache_config)
        self._ranks = config.parallel_config.world_size
        recomputes = engine.recomputes_failed_loads
        self._reports_invalid_blocks = support.handles_invalid_blocks(self._groups, recomputes)
        default = CPU_SYNC_SECONDS if compat.runs_on_cpu() else GPU_SYNC_SECONDS
        budget = default if settings.sync_load_budget is None else settings.sync_load_budget
        self._why_no_sync = self._prepare_sync_loads() if budget else "sync_load_budget is 0"
        # Synchronous loads may stall each step for this many seconds.
        self.sync_budget = 0.0 if self._why_no_sync else budget
        self._engine_id = str(self._transfer_config.engine_id)
        self._role = str(self._transfer_config.kv_role)
        names = {"model": config.model_config.served_model_name, "namespace": settings.namespace}
        self._labels = {name: label(str(text)) for name, text in names.items()}
        # These two are opened now, so that a bad path stops the engine's start.
        path = settings.trace_path
        self._trace = TraceFile(path, settings.trace_size) if path else None
        self._log_file = LogFile(settings) if settings.request_log else None
        store = LocalStore(config, cache_config, settings, self._engine_id)
        self._dialer = Dialer(partial(runtime.spawn, store.connect), engine.wake, monitor)
        self._description = store.description
        self._weights = Weights(config, settings, engine)
        self._weights.loaded.add_done_callback(lambda _: engine.wake())

    def finish(self, manager: "KVCacheManager") -> Scheduler | None:
        """Build the scheduler before the first step. Return None if the caches cannot be served."""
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
        """Prepare for synchronous loads, or return why this engine can have none."""
        reason = support.why_no_sync_loads()
        if reason:
            return reason
        if not self._reports_invalid_blocks:
            try:
                rollback.roll_back_void_steps(self._engine)
            except Unsupported:
                return "UCM could not undo a step of this scheduler"
        return None

    def _lay_out(self, ranks: list[RankLayout], manager: "KVCacheManager") -> ChunkLayout:
        """Map the ranks' caches to chunks. Raises Unsupported if that cannot be done."""
        if len(ranks) != self._ranks:
            reason = "this model runner does not hand its KV cache to UCM"
            raise Unsupported(next(iter(self._engine.on_connectors("why_declined")), reason))
        groups = merge(ranks)
        rules = []
        singles = manager.coordinator.single_type_managers
        for group, theirs, single in zip(groups, self._groups, singles, strict=True):
            if theirs.cached and not group.layers:
                raise Unsupported("a cache group has no layer with a cache of its own")
            if theirs.dcp > 1 and single.block_size != group.block_tokens:
                raise Unsupported("UCM does not know this vLLM's blocks under context parallelism")
            kind = type(single).__name__
            is_state = kind in support.STATES
            is_draft = kind in support.DRAFT_WINDOWS
            skipped = compat.skipped_tokens(single)
            rules.append(Rule(skipped, is_state, is_draft, theirs.replay_tokens))
        # vLLM does not zero a block that is loaded, and a tail would leave old bytes behind it.
        tails = not compat.zeroes_blocks(manager.kv_cache_config)
        lookahead = compat.drafts(self._config).lookahead
        return ChunkLayout(groups, rules, self._settings, lookahead, tails)

    def _assemble(
        self, layout: ChunkLayout, ranks: list[RankLayout], manager: "KVCacheManager"
    ) -> Scheduler:
        config = self._config
        settings = self._settings
        monitor = self._monitor
        states: dict[str, RequestState] = {}
        status_counts: Counter[KVStatus] = Counter()
        decode_tokens = 1 + compat.drafts(config).tokens
        keys = KeyManager(config, settings.namespace, layout, self._weights, monitor)
        jobs = TransferJobs(self._ranks, self._engine)
        speeds = Speeds()
        observers = Observers(monitor)
        block_refs = BlockRefs(manager.block_pool)

        groups = tuple(layout.groups)
        relays = _find_relays(ranks)
        dialers = self._dial_hosts(ranks, relays, jobs)
        topology = MultiHostTopology(groups, ranks, self._labels)
        link = StoreLink(dialers, topology, jobs, groups, ranks, speeds, observers, monitor)
        host_weights = HostWeights(relays, jobs, self._engine.wake) if relays else None
        readiness = Readiness(link, keys, host_weights, monitor)

        # A MultiConnector may hold several of these connectors, which meet on vLLM's manager.
        connectors = vars(manager).setdefault("_ucm_connectors", {})
        connectors[self._engine.place] = states
        token_stats = TokenStats(connectors, monitor)

        chooser_options = ChooserOptions(
            sync_budget=self.sync_budget,
            async_steps=compat.async_load_steps(config),
            max_num_seqs=config.scheduler_config.max_num_seqs,
        )
        chooser = LoadChooser(chooser_options, speeds, states, status_counts)
        singles = manager.coordinator.single_type_managers
        load_options = LoadOptions(
            timeout=settings.load_timeout,
            streams=self._engine.recomputes_failed_loads,
            reports_invalid_blocks=self._reports_invalid_blocks,
            draft_windows=[singles[group] for group in layout.drafts],
        )
        loads = LoadManager(
            layout, keys, link, jobs, speeds, chooser, token_stats, observers, load_options, monitor
        )

        save_options = SaveOptions(
            labels=self._labels,
            urgent=self._role == "kv_producer",
            recent=RecentSaves() if self._weights.spreads_experts else None,
        )
        saves = SaveManager(
            layout, link, jobs, block_refs, keys.extra_keys, observers, save_options, monitor
        )
        planner = SavePlanner(layout, manager, block_refs, saves, observers, decode_tokens > 1)

        exports = compat.EXPORTS_METRICS and self._engine.logs_stats
        scheduler = Scheduler(
            manager=manager,
            states=states,
            status_counts=status_counts,
            layout=layout,
            keys=keys,
            link=link,
            readiness=readiness,
            jobs=jobs,
            speeds=speeds,
            loads=loads,
            timers=SaveTimers(),
            planner=planner,
            saves=saves,
            token_stats=token_stats,
            stats=StatsReporter(link, readiness, monitor, exports),
            observers=observers,
            monitor=monitor,
            decode_tokens=decode_tokens,
        )
        self._add_features(scheduler, block_refs)
        return scheduler

    def _add_features(self, scheduler: Scheduler, block_refs: BlockRefs) -> None:
        """Add an observer for each feature that is on. They are called in this order."""
        settings = self._settings
        monitor = self._monitor
        layout = scheduler.layout
        keys = scheduler.keys
        link = scheduler.link
        add = scheduler.observers.add

        add(HintReader(settings.namespace, monitor))
        if settings.peer_directory or settings.server:
            add(SourceHints(layout))
        add(AheadFetcher(layout, keys, link, settings.load_timeout, monitor))
        if self._engine.has_other_connectors:
            add(PulledRequests())
        if self._role == "kv_producer":
            add(Prefiller(keys, self._engine.has_other_connectors))
        savings = SavedPrefill(scheduler.speeds, keys, link, self._ranks, monitor)
        if self._role == "kv_consumer":
            decoder = Decoder(layout, monitor)
            savings.handed_over = decoder.handed_over
            add(decoder)

        # These three come after the decoder, whose requests cannot be audited.
        earlier = EarlierGeneration(settings.earlier_generation, keys, monitor)
        add(
            GenerationRegistration(
                keys, link, earlier.find if settings.earlier_generation else None
            )
        )
        auditor = None
        if settings.audit_rate or settings.earlier_generation:
            timeout = settings.load_timeout
            comparisons = Comparisons(layout, link, scheduler.jobs, block_refs, timeout, monitor)
            options = AuditOptions(settings.audit_rate, has_drafts=scheduler.decode_tokens > 1)
            auditor = Auditor(layout, keys, link, comparisons, earlier, options, monitor)
            add(auditor)
        add(OlderRoots(layout, keys, link, auditor.earlier_roots if auditor else None))

        # A partial match extends the hit that the older roots have left, so this comes after them.
        if layout.full and compat.publishes_events(self._config):
            add(EventsTracker(layout, scheduler.manager, link))
        explainer = Explainer(layout, keys, link, self._labels["model"], monitor)
        add(explainer)
        add(savings)
        add(TrafficReporter(link, self._labels["model"]))
        self._add_outcomes(scheduler.observers, explainer, savings)
        if layout.full and self._role != "kv_producer":
            add(DemandReporter(layout, link))
        is_alone = self._role != "kv_producer" and not link.spans_hosts
        if is_alone and DeviceCacheReporter.suits(layout, scheduler.manager):
            add(DeviceCacheReporter(layout, scheduler.manager, link))
        if TurnReporter.suits(layout):
            add(TurnReporter(layout))
        add(Receipts(layout, link, monitor))
        add(PinSender(layout, link, settings.namespace, monitor))
        if self._trace:
            add(Recorder(self._trace, layout, monitor))

    def _add_outcomes(
        self, observers: Observers, explainer: Explainer, savings: SavedPrefill
    ) -> None:
        """Add the request log and the requests' spans, as far as they are on."""
        publishers: list[Publisher] = []
        if self._log_file:
            publishers.append(RequestLog(self._log_file, self._monitor))
        if compat.traces_requests(self._config):
            from ucm.connector.features.outcomes.spans import RequestSpans

            publishers.append(RequestSpans(self._config))
        if publishers:
            names = EngineNames(label(self._engine_id), self._labels["model"])
            for observer in (OutcomeReporter(names, explainer, savings, publishers), *publishers):
                observers.add(observer)

    def _dial_hosts(
        self, ranks: list[RankLayout], relays: list[Rank], jobs: TransferJobs
    ) -> dict[str, Dialer]:
        """Return a dialer for each host that has ranks, with this host first."""
        dialers = {host.identity(): self._dialer}
        # Ray may place all ranks elsewhere, and then this host needs no store.
        if not any(each.rank.host in dialers for each in ranks):
            dialers.clear()
            self._dialer.close()
        for rank in relays:
            dial = partial(relayed.dial, jobs, rank, self._engine_id)
            dialers[rank.host] = Dialer(dial, self._engine.wake, self._monitor)
        return dialers

    def _connect(self, scheduler: Scheduler) -> None:
        """Have the workers map the pools, unless a store takes too long to start."""
        jobs = scheduler.jobs
        readiness = scheduler.readiness

        def is_hashed() -> bool:
            if any(jobs):  # Other hosts start their stores, and hash their weights, in jobs.
                jobs.exchange(jobs.take(), drain=True)
            readiness.check()
            return bool(scheduler.keys.root or readiness.declined)

        _await(lambda: self._dialer.is_due, STORE_SECONDS)
        _await(is_hashed, HASH_SECONDS)
        if not readiness.declined:
            scheduler.link.renew()
        while jobs.unsent:
            jobs.exchange(jobs.take(), drain=True)
        # Features get a first step now, so that their questions are answered by the first request.
        ready = bool(scheduler.keys.root and scheduler.link.ready)
        scheduler.observers.notify(Observer.step, ready, idle=True)


def _find_relays(ranks: list[RankLayout]) -> list[Rank]:
    """Return the lowest rank of each other host, which relays calls to that host's store."""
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
