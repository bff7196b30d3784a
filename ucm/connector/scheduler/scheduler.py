"""The scheduler side: follows each request, and tells the workers what to load and save."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ucm import runtime
from ucm.connector import compat
from ucm.connector.keys.file_digests import Unkeyable
from ucm.connector.keys.manager import KeyManager
from ucm.connector.layout.chunks import ChunkLayout, Rule
from ucm.connector.layout.groups import RankLayout, Unsupported, merge
from ucm.connector.metadata import ConnectorMetadata, Setup, WorkerMetadata
from ucm.connector.patches.engine import Engine
from ucm.connector.scheduler.disagg import Handover
from ucm.connector.scheduler.events import EventsTracker
from ucm.connector.scheduler.load.lookup import Lookup
from ucm.connector.scheduler.load.manager import LoadManager
from ucm.connector.scheduler.load.prefetch import Prefetcher
from ucm.connector.scheduler.params import read_params
from ucm.connector.scheduler.save.block_refs import BlockRefs
from ucm.connector.scheduler.save.manager import SaveManager
from ucm.connector.scheduler.save.planner import SavePlanner
from ucm.connector.scheduler.save.timers import SaveTimers
from ucm.connector.scheduler.state import RequestState
from ucm.connector.scheduler.stats import StatsReporter
from ucm.connector.scheduler.store_link import StoreLink
from ucm.connector.support import STATES
from ucm.monitor import Monitor
from ucm.settings import Settings
from ucm.store.catalog import label
from ucm.store.connection import Connection
from ucm.store.protocol import StoreError

log = logging.getLogger("vllm.ucm")

GRACE_SECONDS = 2.0  # Requests wait this long, once, for a store or a hash that is on its way.
START_SECONDS = 10.0  # An idle engine is kept stepping for at most this long, to set up.
FLUSH_SECONDS = 5.0
HURRY_SECONDS = 0.05
CROWDED = 0.9  # Share of vLLM's blocks in use.


class Scheduler:
    def __init__(
        self, config: Any, settings: Settings, engine: Engine | None, monitor: Monitor
    ) -> None:
        self._config, self._settings = config, settings
        self._engine, self._monitor = engine, monitor
        self._ranks: int = config.parallel_config.world_size
        self._link = StoreLink(config.kv_transfer_config.engine_id, settings, self._ranks, monitor)
        self._handover = Handover(config.kv_transfer_config.kv_role, monitor)
        self.keys = KeyManager(config, settings, engine, monitor)
        self.stats = StatsReporter(
            self._link, monitor, compat.EXPORTS_METRICS and (not engine or engine.logs_stats)
        )
        self._timers, self._prefetcher = SaveTimers(), Prefetcher()
        self._step_tokens = 1 + compat.drafts(config).tokens  # At most, for a request that decodes.
        self._states: dict[str, RequestState] = {}
        self._shares: list[RankLayout] = []
        self._load_reports: list[tuple[str, bool]] = []
        self._manager: Any = None
        self._start_until: float | None = None
        self._unready_since: float | None = None
        self._declined = False
        self._unplaced = False  # In this step, vLLM had its answer for a request, but no blocks.
        # These wait for the workers' shares.
        self._layout: ChunkLayout | None = None
        self._loads: LoadManager
        self._saves: SaveManager
        self._planner: SavePlanner
        self._events: EventsTracker | None = None

    def bind(self, manager: Any) -> None:
        self._manager = manager

    # A request's life.

    def arrive(self, request: Any) -> RequestState:
        if not (state := self._states.get(request.request_id)):
            params = read_params(request.kv_transfer_params, self._monitor)
            state = RequestState(request, self.keys.extra_keys.read(request), params)
            state.saving = params.max_offload_tokens > 0
            self._states[request.request_id] = state
            if _may_load(state):
                self._prefetcher.waiting[state] = None
        return state

    def match(self, request: Any, have: int) -> int | None:
        state, now = self.arrive(request), runtime.now()
        if state.load_failed:  # vLLM would try the same hit for ever.
            return 0
        state.asked, state.miss = request.num_tokens - 1 - have, "unavailable"
        if self._declined or not _may_load(state):
            state.miss = "unkeyable" if self._declined else "not_wanted"
            return 0
        self._link.poll()
        self._check_weights()
        if not self._ready():
            self._unready_since = self._unready_since or now
            if self._declined:
                return 0
            if now - self._unready_since < GRACE_SECONDS:
                return None
            named = self.keys.root
            cause = "its store is not ready" if named else "it is still hashing the weights"
            self._monitor.note("unready_lookups", f"recomputes for now: {cause}")
            return 0
        assert self._layout and self.keys.root
        self._prefetcher.forget(state)
        self._unready_since = None
        state.first_asked = state.first_asked or now
        if state.promised is None:
            state.promised = self._handover.promised(self.keys.root, request.kv_transfer_params)
        keyed = self.keys.give_chain(state, self._layout)
        tokens = self._loads.match(state, have) if keyed else None
        # A lookup has a deadline of its own. This one is for the wait before it begins.
        late = not state.lookup and now - state.first_asked > self._settings.load_timeout
        self._unplaced |= tokens is not None
        return 0 if tokens is None and late else tokens

    def allocated(self, request: Any, blocks: Any, tokens: int) -> None:
        self.keys.device_used, self._unplaced = True, False
        state = self.arrive(request)
        self._prefetcher.forget(state)
        self._timers.put(state)
        self._monitor.count("asked_tokens", state.asked)
        self._monitor.count(f"missed_tokens {state.miss}", max(state.asked - tokens, 0))
        state.asked, state.expiries, state.first_asked, state.read = 0, 0, None, {}
        if lookup := state.lookup:
            if lookup.found:
                self._handover.possible = lookup.found.writable
            if not self._handover.publishes:  # What this host has, the decoder's may lack.
                state.held = max(state.held, lookup.stored)
                state.saved = max(state.saved, lookup.stored)
            if tokens:
                self._loads.start(state, blocks.get_block_ids(), tokens)
            self._loads.release(state)

    def loaded(self, request: Any) -> dict[int, int]:
        return self._states[request.request_id].loaded

    def preempt(self, request_id: str) -> None:
        if state := self._states.get(request_id):
            state.began = None
            self._timers.put(state)
            if self._layout:
                self._planner.drop(state)
            if not (self._layout and request_id in self._loads.loads):
                state.loaded = {}

    def finish(self, request: Any, failed: bool) -> dict[str, Any] | None:
        """Returns what a prefiller's reply tells the decoder."""
        if state := self._states.pop(request.request_id, None):
            self._timers.remove(state)
            self._prefetcher.forget(state)
        if not state or not self._layout:
            return None
        self._loads.release(state)
        self._loads.stop_streams(request.request_id)
        try:
            if not failed:
                self._planner.finish(state)
        finally:
            self._planner.drop(state)
        self._saves.end(state)
        self._advance_saves()
        root = self.keys.root
        if self._handover.publishes and root and state.saving and self._handover.possible:
            return self._handover.promise(root, min(request.num_prompt_tokens, state.boundary))
        return None

    # A step.

    def schedule(self, output: Any) -> None:
        self._link.poll()
        if output.total_num_scheduled_tokens:
            self._check_weights()
        offers = {}
        if not compat.IS_LEGACY:
            for request_id in output.preempted_req_ids or ():
                self.preempt(request_id)
            if block_state := output.kv_connector_block_state:
                offers = block_state.boundary_state_offloads
        for request_id in (*offers, *(new.req_id for new in output.scheduled_new_reqs)):
            if state := self._states.get(request_id):
                self._prefetcher.forget(state)
                self._timers.put(state)
        ready = self._ready()
        for state in self._timers.take():
            name = state.request.request_id
            self._visit(state, output.num_scheduled_tokens.get(name), offers.get(name, ()), ready)
        if self._layout:
            self._loads.end_step(output, self._states)
            self._saves.crowded = self._unplaced or self._manager.block_pool.get_usage() > CROWDED
            self._unplaced = False
            self._advance_saves()
        # Not for a request that only waits: vLLM's pause ends when no connector is busy.
        active = bool(
            output.total_num_scheduled_tokens or self.awaits_workers() or self._is_saving()
        )
        if ready and (connection := self._link.ready):
            if self._prefetcher.waiting:
                self._prefetcher.step(len(connection.wire.pool), self._prefetch)
            if self._events:
                self._events.step(connection, idle=not active)
        self.stats.step(active, owes=bool(self._events and self._events.busy()))

    def _visit(self, state: RequestState, tokens: int | None, offers: Any, ready: bool) -> None:
        """This step computes `tokens` of the request."""
        if not tokens:
            return self._timers.put(state)
        start = state.request.num_computed_tokens
        if state.began is None:
            self.keys.begin(state, start)
        due = start + tokens >= state.due or offers
        if due and ready and self._layout and self.keys.may_save(state, self._layout):
            self._planner.hold(state, start, start + tokens, offers)
        if state.saving and not self._declined:
            decodes = start + tokens >= state.request.num_tokens
            steps = (state.due - start - tokens - 1) // self._step_tokens if decodes else 0
            self._timers.put(state, max(steps, 0))

    def _prefetch(self, state: RequestState, room: int) -> Lookup | None:
        assert self._layout
        keyed = self.keys.give_chain(state, self._layout)
        return self._loads.prefetch(state, room) if keyed else None

    def plan(self) -> ConnectorMetadata:
        if not self._layout:
            return ConnectorMetadata()
        loader, saver = self._loads, self._saves
        plan = ConnectorMetadata(None, loader.moves, saver.moves, loader.part_moves)
        plan.idle = bool(plan.loads or plan.parts) and all(
            state.began is None for state in self._states.values()
        )
        loader.moves, saver.moves, loader.part_moves = {}, {}, {}
        idle = not loader.loads and not saver.copies and not saver.queue
        if idle and not self._declined and (ticket := self._link.renew()):
            plan.setup = Setup(ticket, tuple(self._layout.groups))
            self._start_until = 0.0
        return plan

    def hear(self, report: WorkerMetadata | None, finished_loads: Iterable[str] = ()) -> None:
        if report:
            self._shares += report.shares
            if report.shares and len(self._shares) == self._ranks:
                self._lay_out()
            self._load_reports += report.loaded
            for ticket, good in report.joined:
                self._link.joined(ticket, good)
            for number, good in report.parts:
                self._loads.part_copied(number, good)
            for number, good in report.saved:
                assert self._link.connection
                self._saves.copied(number, good, self._link.connection)
        if self._layout:
            for request_id in finished_loads:
                self._loads.finished(request_id)
            self._loads.sample_prefill()
            self._planner.ripen()
            self._advance_saves()

    def exchange(self, plan: ConnectorMetadata, drain: bool = False) -> bool:
        """Send a plan and hear the reports, outside a step. Whether every worker is now idle."""
        assert self._engine
        outcomes = self._engine.on_connectors("run_plan", plan, drain)
        for _, report in outcomes:
            self.hear(report)
        return all(idle for idle, _ in outcomes)

    @property
    def has_heard(self) -> bool:
        return bool(self._shares or self._declined)

    def awaits_workers(self) -> bool:
        return bool(
            self._link.joining or (self._layout and (self._saves.copies or self._loads.loads))
        )

    def take_load_reports(self) -> list[tuple[str, bool]]:
        reports, self._load_reports = self._load_reports, []
        return reports

    def take_events(self) -> list[Any]:
        return self._events.take() if self._events else []

    def load_failed(self, request_id: str) -> None:
        if self._layout:
            self._loads.fail(request_id)
        if state := self._states.get(request_id):
            state.load_failed, state.loaded = True, {}
            state.held = state.saved = 0  # What the store seemed to have may be damaged.

    def busy(self) -> bool:
        """Whether an engine without requests must go on stepping."""
        if self._start_until is None:
            self._start_until = runtime.now() + START_SECONDS
        if self._start_until and not self._declined and runtime.now() < self._start_until:
            return True
        return self._is_saving() or self.stats.busy()

    def frees_blocks(self) -> bool:
        """vLLM asks this when it is out of blocks, and preempts unless the answer is yes."""
        if not self._layout:
            return False
        free = self._manager.block_pool.get_num_free_blocks
        before = free()
        self._planner.shed()
        return bool(free() > before or self._saves.frees_blocks())

    # Events between steps.

    def flush(self) -> None:
        """Finish the transfers without steps, and give vLLM all its blocks back."""
        if self._layout:
            self._loads.stop_streams()
            self._planner.drop_all()
            self.finish_transfers()

    def finish_transfers(self, hurry: bool = False) -> None:
        """In a hurry, saves that find no room at once are dropped."""
        self._saves.crowded |= hurry
        saver, connection = self._saves, self._link.connection
        if not self._engine or not connection:
            return
        deadline = runtime.now() + (HURRY_SECONDS if hurry else FLUSH_SECONDS)
        pending = bool(saver.queue or self.awaits_workers())
        while pending:
            self._link.poll(0.005 if saver.queue else 0.0)
            self._advance_saves()
            if runtime.now() > deadline:
                saver.abandon(connection, "the engine could not wait for it")
            plan, saver.moves = ConnectorMetadata(saves=saver.moves), {}
            if self.exchange(plan, drain=True):
                saver.release_copied_blocks()
            pending = bool(saver.queue or saver.moves)

    def device_emptied(self) -> None:
        self.keys.device_emptied(has_requests=bool(self._states))
        if self._events:
            self._events.forget()

    def close(self) -> None:
        self.keys.extra_keys.close()
        if (connection := self._link.ready) and not self._settings.server:
            with suppress(StoreError):  # A store that is alive goes on writing by itself.
                connection.wait(connection.call("flush"), FLUSH_SECONDS)
        self._link.close()

    def _lay_out(self) -> None:
        config, manager = self._config, self._manager
        try:
            groups = merge(self._shares)
        except Unsupported as error:
            return self.decline(str(error))
        rules = [
            Rule(compat.skipped_tokens(single), type(single).__name__ in STATES)
            for single in manager.coordinator.single_type_managers
        ]
        # vLLM does not zero a block that is loaded, and a tail would leave old bytes behind it.
        tails = not compat.zeroes_blocks(manager.kv_cache_config)
        drafts = compat.drafts(config)
        layout = ChunkLayout(groups, rules, self._settings, drafts.lookahead, tails)
        block_refs = BlockRefs(manager.block_pool)
        ranks, monitor, extra_keys = self._ranks, self._monitor, self.keys.extra_keys
        streams, timeout = compat.recomputes_failed_loads(config), self._settings.load_timeout
        self._loads = LoadManager(layout, self._link, ranks, timeout, streams, monitor)
        labels = {"model": label(config.model_config.served_model_name)}
        labels["namespace"] = label(self._settings.namespace)
        self._saves = SaveManager(
            layout, block_refs, ranks, extra_keys, monitor, labels, self._handover.publishes
        )
        if layout.full and compat.publishes_events(config):
            self._events = EventsTracker(layout, manager)
        self._planner = SavePlanner(layout, manager, block_refs, self._saves, drafts.tokens > 0)
        self._layout = layout
        log.info(
            "UCM is on: %s, %s kernel, chunks of %d tokens (%s), patches: %s",
            self._link.description,
            self._shares[0].kernel,
            layout.chunk,
            ", ".join(group.description()["encoding"] for group in groups),
            ", ".join(self._engine.patches) if self._engine else "none",
        )
        self._ready()  # So that weights which cannot be named are reported at start-up.

    def decline(self, reason: str) -> None:
        self._declined = True
        log.warning("UCM caches nothing: %s", reason)
        self._link.close()

    def _ready(self) -> bool:
        if self._layout and not self.keys.root and not self._declined:
            try:
                self.keys.find_root(self._layout)
            except (Unkeyable, OSError) as error:
                self.decline(f"{error}. Name the weights with the setting model_id.")
        return bool(self.keys.root and self._link.ready)

    def _check_weights(self) -> None:
        for state in self._states.values() if self.keys.changed() else ():
            self._prefetcher.forget(state)
            if self._layout:
                self._loads.release(state)
                self._planner.drop(state)
            state.chain, state.keys, state.ends, state.read = None, [], [], {}
            state.held = state.boundary = state.saved = 0
            # Its blocks hold KV of the old weights, and its next tokens will build on them.
            state.saving &= not state.request.num_computed_tokens

    def _is_saving(self) -> bool:
        return bool(self._layout and (self._saves.busy() or self._saves.copies))

    def _advance_saves(self) -> None:
        if not self._saves.busy():
            return
        if connection := self._link.ready:
            for state in self._saves.advance(connection):
                self._retire(state, connection)
        else:
            self._saves.abandon(self._link.connection, "the store has ended")

    def _retire(self, state: RequestState, connection: Connection) -> None:
        """The request has ended, and so have its saves."""
        layout, request = self._layout, state.request
        if not self._handover.publishes:  # A prefiller's chunks stay in use, for the decoder.
            connection.finish(state.keys, state.ends, request.num_output_tokens)
        if state.params.pin_seconds and layout and state.chain:
            end = layout.reach(request.num_prompt_tokens, state.save_limit(layout.lookahead))
            spans = layout.spans(min(end, state.saved))
            connection.pin([state.chain.key(span) for span in spans], state.params.pin_seconds)
        if self._events:
            self._events.add(state)


def _may_load(state: RequestState) -> bool:
    return state.params.max_load_tokens > 0 and not compat.must_recompute(state.request)
