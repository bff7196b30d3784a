"""The scheduler side: follows each request, and tells the workers what to load and save."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ucm import runtime
from ucm.connector import compat, geometry
from ucm.connector.agenda import Agenda
from ucm.connector.events import Announcer
from ucm.connector.fingerprint import Unkeyable
from ucm.connector.grid import Grid, Rule
from ucm.connector.handover import Handover
from ucm.connector.holder import Holder
from ucm.connector.keyring import Keyring
from ucm.connector.link import Link
from ucm.connector.loader import Loader
from ucm.connector.lookup import Lookup
from ucm.connector.messages import Plan, Report, Setup
from ucm.connector.meter import Meter
from ucm.connector.patches.engine import Engine
from ucm.connector.pins import Pins
from ucm.connector.prefetch import Prefetcher
from ucm.connector.saver import Saver
from ucm.connector.support import STATES
from ucm.connector.track import Track
from ucm.connector.wishes import read_wishes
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
        self._link = Link(config.kv_transfer_config.engine_id, settings, self._ranks, monitor)
        self._handover = Handover(config.kv_transfer_config.kv_role, monitor)
        self.keyring = Keyring(config, settings, engine, monitor)
        self.meter = Meter(
            self._link, monitor, compat.EXPORTS_METRICS and (not engine or engine.logs_stats)
        )
        self._agenda, self._prefetcher = Agenda(), Prefetcher()
        self._step_tokens = 1 + compat.drafts(config).tokens  # At most, for a request that decodes.
        self._tracks: dict[str, Track] = {}
        self._shares: list[geometry.Share] = []
        self._load_reports: list[tuple[str, bool]] = []
        self._manager: Any = None
        self._start_until: float | None = None
        self._unready_since: float | None = None
        self._declined = False
        self._unplaced = False  # In this step, vLLM had its answer for a request, but no blocks.
        # These wait for the workers' shares.
        self._grid: Grid | None = None
        self._loader: Loader
        self._saver: Saver
        self._holder: Holder
        self._announcer: Announcer | None = None

    def bind(self, manager: Any) -> None:
        self._manager = manager

    # A request's life.

    def arrive(self, request: Any) -> Track:
        if not (track := self._tracks.get(request.request_id)):
            wishes = read_wishes(request.kv_transfer_params, self._monitor)
            track = Track(request, self.keyring.contents.read(request), wishes)
            track.saving = wishes.max_offload_tokens > 0
            self._tracks[request.request_id] = track
            if _may_load(track):
                self._prefetcher.waiting[track] = None
        return track

    def match(self, request: Any, have: int) -> int | None:
        track, now = self.arrive(request), runtime.now()
        if track.load_failed:  # vLLM would try the same hit for ever.
            return 0
        track.asked, track.miss = request.num_tokens - 1 - have, "unavailable"
        if self._declined or not _may_load(track):
            track.miss = "unkeyable" if self._declined else "not_wanted"
            return 0
        self._link.poll()
        self._check_weights()
        if not self._ready():
            self._unready_since = self._unready_since or now
            if self._declined:
                return 0
            if now - self._unready_since < GRACE_SECONDS:
                return None
            named = self.keyring.root
            cause = "its store is not ready" if named else "it is still hashing the weights"
            self._monitor.note("unready_lookups", f"recomputes for now: {cause}")
            return 0
        assert self._grid and self.keyring.root
        self._prefetcher.forget(track)
        self._unready_since = None
        track.first_asked = track.first_asked or now
        if track.promised is None:
            track.promised = self._handover.promised(self.keyring.root, request.kv_transfer_params)
        keyed = self.keyring.give_chain(track, self._grid)
        tokens = self._loader.match(track, have) if keyed else None
        # A lookup has a deadline of its own. This one is for the wait before it begins.
        late = not track.lookup and now - track.first_asked > self._settings.load_timeout
        self._unplaced |= tokens is not None
        return 0 if tokens is None and late else tokens

    def allocated(self, request: Any, blocks: Any, tokens: int) -> None:
        self.keyring.device_used, self._unplaced = True, False
        track = self.arrive(request)
        self._prefetcher.forget(track)
        self._agenda.put(track)
        self._monitor.count("asked_tokens", track.asked)
        self._monitor.count(f"missed_tokens {track.miss}", max(track.asked - tokens, 0))
        track.asked, track.expiries, track.first_asked, track.read = 0, 0, None, {}
        if lookup := track.lookup:
            if lookup.found:
                self._handover.possible = lookup.found.writable
            if not self._handover.publishes:  # What this host has, the decoder's may lack.
                track.held = max(track.held, lookup.stored)
                track.saved = max(track.saved, lookup.stored)
            if tokens:
                self._loader.start(track, blocks.get_block_ids(), tokens)
            self._loader.release(track)

    def loaded(self, request: Any) -> dict[int, int]:
        return self._tracks[request.request_id].loaded

    def preempt(self, request_id: str) -> None:
        if track := self._tracks.get(request_id):
            track.began = None
            self._agenda.put(track)
            if self._grid:
                self._holder.drop(track)
            if not (self._grid and request_id in self._loader.loads):
                track.loaded = {}

    def finish(self, request: Any, failed: bool) -> dict[str, Any] | None:
        """Returns what a prefiller's reply tells the decoder."""
        if track := self._tracks.pop(request.request_id, None):
            self._agenda.remove(track)
            self._prefetcher.forget(track)
        if not track or not self._grid:
            return None
        self._loader.release(track)
        self._loader.stop_streams(request.request_id)
        try:
            if not failed:
                self._holder.finish(track)
        finally:
            self._holder.drop(track)
        self._saver.end(track)
        self._advance_saves()
        root = self.keyring.root
        if self._handover.publishes and root and track.saving and self._handover.possible:
            return self._handover.promise(root, min(request.num_prompt_tokens, track.point))
        return None

    # A step.

    def schedule(self, output: Any) -> None:
        self._link.poll()
        if output.total_num_scheduled_tokens:
            self._check_weights()
        offers = {}
        if not compat.IS_OLDER:
            for request_id in output.preempted_req_ids or ():
                self.preempt(request_id)
            if state := output.kv_connector_block_state:
                offers = state.boundary_state_offloads
        for request_id in (*offers, *(new.req_id for new in output.scheduled_new_reqs)):
            if track := self._tracks.get(request_id):
                self._prefetcher.forget(track)
                self._agenda.put(track)
        ready = self._ready()
        for track in self._agenda.take():
            name = track.request.request_id
            self._visit(track, output.num_scheduled_tokens.get(name), offers.get(name, ()), ready)
        if self._grid:
            self._loader.end_step(output, self._tracks)
            self._saver.crowded = self._unplaced or self._manager.block_pool.get_usage() > CROWDED
            self._unplaced = False
            self._advance_saves()
        # Not for a request that only waits: vLLM's pause ends when no connector is busy.
        active = bool(output.total_num_scheduled_tokens or self.awaits_workers() or self._saves())
        if ready and (connection := self._link.ready):
            if self._prefetcher.waiting:
                self._prefetcher.step(len(connection.wire.pool), self._prefetch)
            if self._announcer:
                self._announcer.step(connection, idle=not active)
        self.meter.step(active, owes=bool(self._announcer and self._announcer.busy()))

    def _visit(self, track: Track, tokens: int | None, offers: Any, ready: bool) -> None:
        """This step computes `tokens` of the request."""
        if not tokens:
            return self._agenda.put(track)
        start = track.request.num_computed_tokens
        if track.began is None:
            self.keyring.begin(track, start)
        due = start + tokens >= track.due or offers
        if due and ready and self._grid and self.keyring.may_save(track, self._grid):
            self._holder.hold(track, start, start + tokens, offers)
        if track.saving and not self._declined:
            decodes = start + tokens >= track.request.num_tokens
            steps = (track.due - start - tokens - 1) // self._step_tokens if decodes else 0
            self._agenda.put(track, max(steps, 0))

    def _prefetch(self, track: Track, room: int) -> Lookup | None:
        assert self._grid
        keyed = self.keyring.give_chain(track, self._grid)
        return self._loader.prefetch(track, room) if keyed else None

    def plan(self) -> Plan:
        if not self._grid:
            return Plan()
        loader, saver = self._loader, self._saver
        plan = Plan(None, loader.moves, saver.moves, loader.part_moves)
        plan.idle = bool(plan.loads or plan.parts) and all(
            track.began is None for track in self._tracks.values()
        )
        loader.moves, saver.moves, loader.part_moves = {}, {}, {}
        idle = not loader.loads and not saver.copies and not saver.queue
        if idle and not self._declined and (ticket := self._link.renew()):
            plan.setup = Setup(ticket, tuple(self._grid.groups))
            self._start_until = 0.0
        return plan

    def hear(self, report: Report | None, finished_loads: Iterable[str] = ()) -> None:
        if report:
            self._shares += report.shares
            if report.shares and len(self._shares) == self._ranks:
                self._lay_out()
            self._load_reports += report.loaded
            for ticket, good in report.joined:
                self._link.joined(ticket, good)
            for number, good in report.parts:
                self._loader.part_copied(number, good)
            for number, good in report.saved:
                assert self._link.connection
                self._saver.copied(number, good, self._link.connection)
        if self._grid:
            for request_id in finished_loads:
                self._loader.finished(request_id)
            self._loader.measure_prefill()
            self._holder.ripen()
            self._advance_saves()

    def exchange(self, plan: Plan, drain: bool = False) -> bool:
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
            self._link.joining or (self._grid and (self._saver.copies or self._loader.loads))
        )

    def take_load_reports(self) -> list[tuple[str, bool]]:
        reports, self._load_reports = self._load_reports, []
        return reports

    def take_events(self) -> list[Any]:
        return self._announcer.take() if self._announcer else []

    def load_failed(self, request_id: str) -> None:
        if self._grid:
            self._loader.fail(request_id)
        if track := self._tracks.get(request_id):
            track.load_failed, track.loaded = True, {}
            track.held = track.saved = 0  # What the store seemed to have may be damaged.

    def busy(self) -> bool:
        """Whether an engine without requests must go on stepping."""
        if self._start_until is None:
            self._start_until = runtime.now() + START_SECONDS
        if self._start_until and not self._declined and runtime.now() < self._start_until:
            return True
        return self._saves() or self.meter.busy()

    def frees_blocks(self) -> bool:
        """vLLM asks this when it is out of blocks, and preempts unless the answer is yes."""
        if not self._grid:
            return False
        free = self._manager.block_pool.get_num_free_blocks
        before = free()
        self._holder.shed()
        return bool(free() > before or self._saver.frees_blocks())

    # Events between steps.

    def flush(self) -> None:
        """Finish the transfers without steps, and give vLLM all its blocks back."""
        if self._grid:
            self._loader.stop_streams()
            self._holder.drop_all()
            self.finish_transfers()

    def finish_transfers(self, hurry: bool = False) -> None:
        """In a hurry, saves that find no room at once are dropped."""
        self._saver.crowded |= hurry
        saver, connection = self._saver, self._link.connection
        if not self._engine or not connection:
            return
        deadline = runtime.now() + (HURRY_SECONDS if hurry else FLUSH_SECONDS)
        pending = bool(saver.queue or self.awaits_workers())
        while pending:
            self._link.poll(0.005 if saver.queue else 0.0)
            self._advance_saves()
            if runtime.now() > deadline:
                saver.abandon(connection, "the engine could not wait for it")
            plan, saver.moves = Plan(saves=saver.moves), {}
            if self.exchange(plan, drain=True):
                saver.unpin_copies()
            pending = bool(saver.queue or saver.moves)

    def device_emptied(self) -> None:
        self.keyring.device_emptied(has_requests=bool(self._tracks))
        if self._announcer:
            self._announcer.forget()

    def close(self) -> None:
        self.keyring.contents.close()
        if (connection := self._link.ready) and not self._settings.server:
            with suppress(StoreError):  # A store that is alive goes on writing by itself.
                connection.wait(connection.call("flush"), FLUSH_SECONDS)
        self._link.close()

    def _lay_out(self) -> None:
        config, manager = self._config, self._manager
        try:
            groups = geometry.merge(self._shares)
        except geometry.Unsupported as error:
            return self.decline(str(error))
        rules = [
            Rule(compat.skipped_tokens(single), type(single).__name__ in STATES)
            for single in manager.coordinator.single_type_managers
        ]
        # vLLM does not zero a block that is loaded, and a tail would leave old bytes behind it.
        tails = not compat.zeroes_blocks(manager.kv_cache_config)
        drafts = compat.drafts(config)
        grid = Grid(groups, rules, self._settings, drafts.lookahead, tails)
        pins = Pins(manager.block_pool)
        ranks, monitor, contents = self._ranks, self._monitor, self.keyring.contents
        streams, timeout = compat.recomputes_failed_loads(config), self._settings.load_timeout
        self._loader = Loader(grid, self._link, ranks, timeout, streams, monitor)
        labels = {"model": label(config.model_config.served_model_name)}
        labels["namespace"] = label(self._settings.namespace)
        self._saver = Saver(grid, pins, ranks, contents, monitor, labels, self._handover.publishes)
        if grid.full and compat.publishes_events(config):
            self._announcer = Announcer(grid, manager)
        self._holder = Holder(grid, manager, pins, self._saver, drafts.tokens > 0)
        self._grid = grid
        log.info(
            "UCM is on: %s, %s kernel, chunks of %d tokens (%s), patches: %s",
            self._link.description,
            self._shares[0].kernel,
            grid.chunk,
            ", ".join(group.description()["encoding"] for group in groups),
            ", ".join(self._engine.patches) if self._engine else "none",
        )
        self._ready()  # So that weights which cannot be named are reported at start-up.

    def decline(self, reason: str) -> None:
        self._declined = True
        log.warning("UCM caches nothing: %s", reason)
        self._link.close()

    def _ready(self) -> bool:
        if self._grid and not self.keyring.root and not self._declined:
            try:
                self.keyring.find_root(self._grid)
            except (Unkeyable, OSError) as error:
                self.decline(f"{error}. Name the weights with the setting model_id.")
        return bool(self.keyring.root and self._link.ready)

    def _check_weights(self) -> None:
        for track in self._tracks.values() if self.keyring.changed() else ():
            self._prefetcher.forget(track)
            if self._grid:
                self._loader.release(track)
                self._holder.drop(track)
            track.chain, track.keys, track.ends, track.read = None, [], [], {}
            track.held = track.point = track.saved = 0
            # Its blocks hold KV of the old weights, and its next tokens will build on them.
            track.saving &= not track.request.num_computed_tokens

    def _saves(self) -> bool:
        return bool(self._grid and (self._saver.busy() or self._saver.copies))

    def _advance_saves(self) -> None:
        if not self._saver.busy():
            return
        if connection := self._link.ready:
            for track in self._saver.advance(connection):
                self._retire(track, connection)
        else:
            self._saver.abandon(self._link.connection, "the store has ended")

    def _retire(self, track: Track, connection: Connection) -> None:
        """The request has ended, and so have its saves."""
        grid, request = self._grid, track.request
        if not self._handover.publishes:  # A prefiller's chunks stay in use, for the decoder.
            connection.finish(track.keys, track.ends, request.num_output_tokens)
        if track.wishes.pin_seconds and grid and track.chain:
            end = grid.reach(request.num_prompt_tokens, track.save_limit(grid.lookahead))
            spans = grid.spans(min(end, track.saved))
            connection.pin([track.chain.key(span) for span in spans], track.wishes.pin_seconds)
        if self._announcer:
            self._announcer.add(track)


def _may_load(track: Track) -> bool:
    return track.wishes.max_load_tokens > 0 and not compat.must_recompute(track.request)
