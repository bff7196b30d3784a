"""Starts one rank's jobs, and collects their results. All of it runs on the model's thread, but for
what goes to the one thread that joins a pool and compares chunks."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from functools import partial
from typing import NamedTuple

import torch

from ucm import runtime
from ucm.connector.layout.groups import Group, RankLayout
from ucm.connector.layout.parts import Part, save_turns
from ucm.connector.metadata import (
    BACKGROUND,
    AsyncLoad,
    CallStore,
    Compare,
    ConnectorMetadata,
    Difference,
    JobResult,
    JoinPool,
    LeavePool,
    Move,
    NameWeights,
    OpenStore,
    RegisterPool,
    RelayJob,
    Save,
    SyncLoad,
    Work,
    WorkerMetadata,
)
from ucm.connector.worker.compare import ChunkShare, compare
from ucm.connector.worker.kv_caches import KVCaches, Planes
from ucm.connector.worker.relay import Relay
from ucm.kernels.device import transfers_for
from ucm.kernels.host_memory import Registration
from ucm.kernels.layout import Layout, Share
from ucm.kernels.transfer import Job
from ucm.monitor import Monitor
from ucm.store import handshake
from ucm.store.protocol import StoreError

log = logging.getLogger("vllm.ucm")

SHUTDOWN_SECONDS = 3.0  # For transfers under way. vLLM gives a worker five in all.
DRAIN_SECONDS = 60.0  # For transfers under way, before a sleep or a reset.
IDLE_WAIT_SECONDS = 0.025  # A step that computes nothing waits this long for its loads.
RELAY_WAIT_SECONDS = 0.002  # And any other this long for a lease in its host's store.

# By kind of job: the name of its fault, and the line in the log.
_FAULTS: dict[type, tuple[str, str]] = {
    JoinPool: ("failed_joins", "could not map the pool"),
    RegisterPool: ("unpinned", "could not host-register its pool, so transfers will be slower"),
    LeavePool: ("failed_joins", "could not unmap the pool"),
    OpenStore: ("failed_starts", "could not reach this host's store"),
    CallStore: ("store_outages", "could not call this host's store"),
    NameWeights: ("unnamed_weights", "could not hash this host's weights"),
    Save: ("failed_saves", "could not save from the KV cache"),
    Compare: ("failed_audits", "could not compare chunks with the KV cache"),
    AsyncLoad: ("failed_loads", "could not load into the KV cache"),
    SyncLoad: ("failed_loads", "could not load into the KV cache"),
}


class Started(NamedTuple):
    work: Work
    outcome: Job  # Its result's seconds, a relay's reply, or None if it was to fail.


class Worker:
    def __init__(self, caches: KVCaches, relay: Relay, monitor: Monitor) -> None:
        self._caches: KVCaches | None = caches  # None while the engine sleeps.
        self._device, self._relay, self._monitor = caches.device, relay, monitor
        self._transfers = transfers_for(caches.device)
        self.layout = RankLayout(self._transfers.name, caches.shapes, caches.rank, caches.heads)
        self._lane = runtime.lane("worker")
        if caches.device.type == "cpu":
            self._lane.submit(runtime.unbind)
        self._started: dict[int, Started] = {}  # By job id.
        self._results: list[JobResult] = []  # For the scheduler side.
        self._ended_loads: dict[str, bool] = {}  # For vLLM: whether each request's load was good.
        self._groups: tuple[Group, ...] = ()
        self._parts: list[Part] = []  # What this host stores of each group.
        self._turns: dict[str, tuple[int, int]] = {}  # See `save_turns`.
        self._planes: dict[tuple[int, Part], Planes | None] = {}  # By group and part.
        self._member: handshake.Membership | None = None
        self._pool = torch.empty(0, dtype=torch.uint8)
        self._registration: Registration | None = None
        self._registered_first = False

    def start(self, metadata: ConnectorMetadata) -> set[int]:
        """Call just before the step's forward pass is launched. Returns the ids of the synchronous
        loads whose bytes that pass will see."""
        delivered = set()
        # Synchronous loads go first, so that they have the link to themselves. No job waits for
        # this step's forward pass, which is queued after them all.
        jobs = sorted(metadata.jobs.items(), key=lambda job: not isinstance(job[1], SyncLoad))
        for job_id, work in jobs:
            if isinstance(work, RelayJob) and work.relay != self.layout.rank:
                continue
            try:
                outcome = self._submit(work, metadata.idle)
                if isinstance(work, SyncLoad):
                    delivered.add(job_id)
            except Exception as error:  # noqa: BLE001 - It is this job's result.
                outcome = _failed(error)
            self._started[job_id] = Started(work, outcome)
        if metadata.idle:  # Or vLLM would poll with empty steps, which take the cores.
            loads = [job.outcome for job in self._started.values() if type(job.work) is AsyncLoad]
            wait(loads, IDLE_WAIT_SECONDS)
        return delivered

    def take_ended_loads(self) -> dict[str, bool]:
        self._collect()
        ended, self._ended_loads = self._ended_loads, {}
        return ended

    def take_results(self) -> WorkerMetadata | None:
        self._collect()
        results, self._results = self._results, []
        if replies := self._relay.take_replies():
            return WorkerMetadata(results, [replies])
        return WorkerMetadata(results) if results else None

    def attach(self, caches: KVCaches | None) -> None:
        """Use these caches from now on. None lets go of them, before their memory is unmapped."""
        self.drain()
        self._caches, self._planes = caches, {}
        self._transfers.forget_caches()
        self._own_layouts()

    def drain(self, timeout: float = DRAIN_SECONDS) -> bool:
        """Whether all that touches the cache has ended."""
        started = [job for job in self._started.values() if not isinstance(job.work, BACKGROUND)]
        return wait([job.outcome for job in started], timeout)

    def close(self) -> None:
        # The session must outlast any copy, or the server would reuse slots that are being written.
        if self.drain(SHUTDOWN_SECONDS):
            self._leave()
        self._relay.shutdown()
        self._lane.shutdown(wait=False)

    def _submit(self, work: Work, idle: bool) -> Job:
        match work:
            case Save(moves):
                return self._transfers.save(self._shares(moves, saving=True), self._pool)
            case AsyncLoad(moves):
                if moves is None:
                    return runtime.finished(None)
                return self._transfers.load(self._shares(moves, saving=False), self._pool)
            case SyncLoad(moves):
                return self._load_for_model(moves)
            case Compare(moves):
                return self._lane.submit(self._compare, moves)
            case JoinPool():
                return self._lane.submit(self._join, work)
            case RegisterPool():
                return self._register_rest()
            case LeavePool():
                return self._lane.submit(self._leave)
            case OpenStore():
                return runtime.spawn(partial(self._relay.open, work))
            case CallStore():
                self._relay.forward(work, IDLE_WAIT_SECONDS if idle else RELAY_WAIT_SECONDS)
                return runtime.finished(0.0)
            case NameWeights():
                return runtime.spawn(self._relay.name_weights)

    def _collect(self) -> None:
        for job_id in [job_id for job_id, job in self._started.items() if job.outcome.done()]:
            work, outcome = self._started.pop(job_id)
            if error := outcome.exception():
                kind, what = _FAULTS[type(work)]
                self._monitor.note(kind, f"{what}: {error!r}")
            if isinstance(work, RelayJob | Compare):
                reply = str(error) if error else outcome.result()
                self._results.append(JobResult(job_id, not error, 0.0, reply))
                continue
            seconds = None if error else outcome.result()
            self._results.append(JobResult(job_id, seconds is not None, seconds or 0.0))
            if isinstance(work, AsyncLoad) and work.request_id is not None:
                self._ended_loads[work.request_id] = seconds is not None

    def _shares(self, moves: list[Move], saving: bool) -> list[Share]:
        """This rank's share of the moves: one table of runs for each cache group and part."""
        if not (self._caches and self._member):
            raise RuntimeError("the KV cache is not mapped")
        by_part: dict[tuple[int, Part], list[Move]] = {}
        for index, whole in enumerate(self._parts):  # With plain offsets, there is one host.
            if own := [move for move in moves if move.group == index and type(move.offset) is int]:
                by_part[index, whole] = own
        for move in moves:
            if not isinstance(move.offset, int):
                for part, offset in move.offset.get(self.layout.rank.host, ()):
                    by_part.setdefault((move.group, part), []).append(move._replace(offset=offset))
        shares = []
        for (index, part), own in by_part.items():
            planes = self._planes_of(self._caches, index, part)
            if planes and (layout := planes.save if saving else planes.load):
                shares.append(Share(layout, planes.runs(own)))
        return shares

    def _load_for_model(self, moves: list[Move] | None) -> Job:
        """Queues the load before the model's next pass. Its bytes are verified and leased, so only
        the copy can fail."""
        if moves is None:
            raise RuntimeError("the scheduler side could not plan it")
        shares = self._shares(moves, saving=False)
        try:
            return self._transfers.load_for_model(shares, self._pool)
        except Exception as error:  # noqa: BLE001 - Whatever it is, plain copies may still work.
            self._monitor.note("repeated_loads", f"repeats a load with plain copies: {error!r}")
            return self._transfers.load_plainly(shares, self._pool)

    def _compare(self, moves: list[Move]) -> list[Difference]:
        assert self._caches
        layers = {g: self._caches.layers_by_address(g) for g in {move.group for move in moves}}
        shares = [
            [ChunkShare(*share, layers[move.group]) for share in self._shares([move], saving=False)]
            for move in moves
        ]
        return compare(shares, self._pool)

    def _join(self, join: JoinPool) -> float:
        """Returns the seconds that this rank takes for its share of one GiB of chunks."""
        self._leave()
        host = self.layout.rank.host
        ticket, near = join.tickets[host], [each for each in join.ranks if each.rank.host == host]
        member = self._member = handshake.join(ticket.address, ticket.token)
        if member.ticket != ticket:
            self._leave()
            raise StoreError("the store has restarted since")
        pool = self._pool = torch.frombuffer(member.pool, dtype=torch.uint8)
        self._groups, self._turns = join.groups, save_turns(self.layout, near)
        self._parts = [Part.held_by(group, near) for group in join.groups]
        self._registration = registration = Registration(pool, self._device)
        self._registered_first = runtime.spawn(registration.first).result()
        layouts = self._own_layouts()
        self._transfers.start(layouts, registration)  # Now, while a failure costs no request.
        if not layouts:
            return 0.0
        link_rate = self._transfers.measure_link(pool)
        own_bytes = sum(layout.row_bytes for layout in layouts)
        return (1 << 30) * own_bytes / sum(group.row_bytes for group in join.groups) / link_rate

    def _register_rest(self) -> Job:
        outcome = runtime.spawn(partial(_register, self._registration, self._registered_first))
        # A CPU's pages are only faulted in, and nothing waits for that.
        return runtime.finished(0.0) if self._device.type == "cpu" else outcome

    def _own_layouts(self) -> list[Layout]:
        """For this host's parts. They are kept, so that no load has to wait for them."""
        if not (caches := self._caches):
            return []
        planes = [self._planes_of(caches, *each) for each in enumerate(self._parts)]
        return [each.load for each in planes if each]

    def _planes_of(self, caches: KVCaches, index: int, part: Part) -> Planes | None:
        if (index, part) not in self._planes:
            columns = part.columns(self._groups[index])
            self._planes[index, part] = caches.planes(index, columns, self._turns)
        return self._planes[index, part]

    def _leave(self) -> None:
        self._transfers.forget_pool()
        if self._registration:
            self._registration.close()
        if self._member:
            self._member.close()
        self._member, self._registration, self._pool = None, None, self._pool.new_empty(0)


def wait(jobs: Sequence[Job], timeout: float) -> bool:
    """Whether all of them have ended within so many seconds."""
    deadline = runtime.now() + timeout
    try:
        for job in jobs:
            job.exception(max(deadline - runtime.now(), 0.0))
    except FutureTimeout:
        return False
    return True


def _failed(error: Exception) -> Job:
    outcome: Future[None] = Future()
    outcome.set_exception(error)
    return outcome


def _register(registration: Registration | None, registered_first: bool) -> float | None:
    if not (registration and registration.rest() and registered_first):
        raise RuntimeError("the driver refused")
    if registration.registered == len(registration.pool):
        log.info("UCM has host-registered its whole pool")
    return 0.0
