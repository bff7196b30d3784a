"""The scheduler side: follows each request, and tells the workers what to load and save."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ucm import runtime
from ucm.connector import compat, geometry, keys
from ucm.connector.content import Contents
from ucm.connector.fingerprint import Unkeyable
from ucm.connector.grid import Grid, Rule
from ucm.connector.handover import Handover
from ucm.connector.holder import Holder
from ucm.connector.identity import describe_engine
from ucm.connector.link import Link
from ucm.connector.loader import Loader
from ucm.connector.messages import Plan, Report, Setup
from ucm.connector.patches.engine import Engine
from ucm.connector.pins import Pins
from ucm.connector.saver import Saver
from ucm.connector.support import STATES
from ucm.connector.track import Track
from ucm.connector.weights import Weights
from ucm.settings import Settings
from ucm.store.protocol import StoreError

log = logging.getLogger("vllm.ucm")

GRACE_SECONDS = 2.0  # Requests wait this long, once, for a store or a hash that is on its way.
START_SECONDS = 10.0  # An idle engine is kept stepping for at most this long, to set up.
FLUSH_SECONDS = 5.0
HURRY_SECONDS = 0.05
CROWDED = 0.9  # Share of vLLM's blocks in use.


class Scheduler:
    def __init__(
        self, config: Any, settings: Settings, engine: Engine | None, faults: runtime.Faults
    ) -> None:
        self._config, self._settings, self._engine, self._faults = config, settings, engine, faults
        self._ranks: int = config.parallel_config.world_size
        self._link = Link(config.kv_transfer_config.engine_id, settings, self._ranks, faults)
        self._handover = Handover(config.kv_transfer_config.kv_role, faults)
        self._weights = Weights(config, settings.model_id, engine)
        self.contents = Contents(config, faults)
        self._tracks: dict[str, Track] = {}
        self._shares: list[geometry.Share] = []
        self._load_reports: list[tuple[str, bool]] = []
        self._manager: Any = None
        self._start_until: float | None = None
        self._unready_since: float | None = None
        self._root: bytes | None = None
        self._declined = False
        self._device_used = False  # Since vLLM's prefix cache was last emptied.
        self._device_stale = False  # It may hold KV of other weights.
        self._weights_changed = False
        self._unplaced = False  # In this step, vLLM had its answer for a request, but no blocks.
        # These wait for the workers' shares.
        self._grid: Grid | None = None
        self._loader: Loader
        self._saver: Saver
        self._holder: Holder

    def bind(self, manager: Any) -> None:
        self._manager = manager

    # A request's life.

    def arrive(self, request: Any) -> Track:
        if not (track := self._tracks.get(request.request_id)):
            track = self._tracks[request.request_id] = Track(request, self.contents.read(request))
        return track

    def match(self, request: Any, have: int) -> int | None:
        if self._declined or compat.must_recompute(request):
            return 0
        track, now = self.arrive(request), runtime.now()
        if track.load_failed:  # vLLM would try the same hit for ever.
            return 0
        self._link.poll()
        self._check_weights()
        if not self._ready():
            self._unready_since = self._unready_since or now
            if self._declined:
                return 0
            if now - self._unready_since < GRACE_SECONDS:
                return None
            cause = "its store is not ready" if self._root else "it is still hashing the weights"
            self._faults.note("unready_lookups", f"recomputes for now: {cause}")
            return 0
        self._unready_since = None
        track.first_asked = track.first_asked or now
        tokens = self._loader.match(track, have) if self._keyed(track) else None
        # A lookup has a deadline of its own. This one is for the wait before it begins.
        late = not track.lookup and now - track.first_asked > self._settings.load_timeout
        self._unplaced |= tokens is not None
        return 0 if tokens is None and late else tokens

    def allocated(self, request: Any, blocks: Any, tokens: int) -> None:
        self._device_used, self._unplaced = True, False
        track = self.arrive(request)
        track.expiries, track.first_asked = 0, None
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
            if self._grid:
                self._holder.drop(track)
            if not (self._grid and request_id in self._loader.loads):
                track.loaded = {}

    def finish(self, request: Any, failed: bool) -> dict[str, Any] | None:
        """Returns what a prefiller's reply tells the decoder."""
        track = self._tracks.pop(request.request_id, None)
        if not track or not self._grid:
            return None
        self._loader.release(track)
        try:
            if not failed:
                self._holder.finish(track)
        finally:
            self._holder.drop(track)
        self._saver.end(track)
        self._advance_saves()
        if self._handover.publishes and self._root and track.saving and self._handover.possible:
            return self._handover.promise(self._root, min(request.num_prompt_tokens, track.point))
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
        ready = self._ready()
        for request_id, tokens in output.num_scheduled_tokens.items():
            if not (track := self._tracks.get(request_id)):
                continue
            start = track.request.num_computed_tokens
            if track.began is None:
                track.began = start
                if self._device_stale and _reuses_device(track):
                    track.saving = False
            due = start + tokens >= track.due or request_id in offers
            if due and ready and self._may_save(track):
                self._holder.hold(track, start, start + tokens, offers.get(request_id, ()))
        if self._grid:
            self._loader.end_step(output, self._tracks)
            self._saver.crowded = self._unplaced or self._manager.block_pool.get_usage() > CROWDED
            self._unplaced = False
            self._advance_saves()

    def plan(self) -> Plan:
        if not self._grid:
            return Plan()
        loader, saver = self._loader, self._saver
        plan = Plan(None, loader.moves, saver.moves)
        loader.moves, saver.moves = {}, {}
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

    def load_failed(self, request_id: str) -> None:
        if track := self._tracks.get(request_id):
            track.load_failed, track.loaded = True, {}

    def busy(self) -> bool:
        """Whether an engine without requests must go on stepping."""
        if self._start_until is None:
            self._start_until = runtime.now() + START_SECONDS
        if self._start_until and not self._declined and runtime.now() < self._start_until:
            return True
        return bool(self._grid and (self._saver.queue or self._saver.copies))

    def frees_blocks(self) -> bool:
        """vLLM asks this when it is out of blocks, and preempts unless the answer is yes."""
        if not self._grid:
            return False
        free = self._manager.block_pool.get_num_free_blocks
        before = free()
        self._holder.shed()
        return bool(free() > before or self._saver.frees_blocks())

    # Events between steps.

    def doubt_weights(self, called: bool = False) -> None:
        self._weights.doubt(called)

    def flush(self) -> None:
        """Finish the transfers without steps, and give vLLM all its blocks back."""
        if self._grid:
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

    def device_discarded(self) -> None:
        """vLLM 0.9.1 may sleep without emptying its prefix cache."""
        self._device_stale |= self._device_used

    def device_emptied(self) -> None:
        self._device_used = self._device_stale = False
        if not self._tracks:
            self.contents.forget_adapter_names()

    def close(self) -> None:
        self.contents.close()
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
        self._loader = Loader(grid, self._link, self._settings.load_timeout, self._faults)
        self._saver = Saver(
            grid, pins, self._ranks, self.contents, self._faults, self._handover.publishes
        )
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
        if self._grid and not self._root and not self._declined:
            try:
                weights = self._weights.name()
            except (Unkeyable, OSError) as error:
                self.decline(f"{error}. Name the weights with the setting model_id.")
                return False
            if weights:
                grid, namespace = self._grid, self._settings.namespace
                engine = describe_engine(self._config, grid.groups, grid.chunk, namespace)
                self._root = keys.root_of(engine, weights)
        return bool(self._root and self._link.ready)

    def _keyed(self, track: Track) -> bool:
        if not track.chain and track.content.done():
            assert self._root and self._grid
            tokens, marks = track.request.all_token_ids, track.content.result().marks
            track.chain = keys.Chain(
                self._root, tokens, marks, self._grid.chunk, self._grid.lookahead
            )
            track.promised = self._handover.promised(self._root, track.request.kv_transfer_params)
        return track.chain is not None

    def _may_save(self, track: Track) -> bool:
        if not track.saving or not self._keyed(track):
            return False
        content, ambiguous = track.content.result(), self.contents.ambiguous
        # Emptying vLLM's prefix cache leaves its cache of encoded media as it was.
        stale_media = any(self._weights_changed or ambiguous(name) for name in content.media_names)
        if stale_media or (ambiguous(content.adapter_name) and _reuses_device(track)):
            track.saving = False
            self._faults.note("doubted_saves", "saves no request that vLLM may serve from stale KV")
        return track.saving

    def _check_weights(self) -> None:
        if not self._weights.changed():
            return
        log.info("UCM uses new keys: the weights have changed")
        self._root, self._weights_changed = None, True
        self._device_stale |= self._device_used
        for track in self._tracks.values():
            if self._grid:
                self._loader.release(track)
                self._holder.drop(track)
            track.chain, track.keys, track.ends = None, [], []
            track.held = track.point = track.saved = 0
            # Its blocks hold KV of the old weights, and its next tokens will build on them.
            track.saving &= not track.request.num_computed_tokens

    def _advance_saves(self) -> None:
        if not self._saver.busy():
            return
        if connection := self._link.ready:
            self._saver.advance(connection)
        else:
            self._saver.abandon(self._link.connection, "the store has ended")


def _reuses_device(track: Track) -> bool:
    """Whether the request began with tokens that UCM did not load."""
    return (track.began or 0) > sum(track.loaded.values())
