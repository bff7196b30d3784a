"""Starts the jobs that the scheduler side sends to one rank, and collects their results.

The public methods run on the model's thread. One background thread joins and leaves the pool, and
compares chunks.
"""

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
from ucm.connector.worker.compare import ChunkSlice, compare
from ucm.connector.worker.kv_caches import KVCaches, Planes
from ucm.connector.worker.relay import Relay
from ucm.kernels.device import transfers_for
from ucm.kernels.host_memory import Registration
from ucm.kernels.layout import CacheSlice, Layout
from ucm.kernels.transfer import TransferFuture
from ucm.monitor import Monitor
from ucm.store import handshake
from ucm.store.protocol import StoreError

log = logging.getLogger("vllm.ucm")

# A shutdown waits this long for running transfers. vLLM gives a worker five seconds in all.
SHUTDOWN_SECONDS = 3.0
DRAIN_SECONDS = 60.0  # A sleep or a reset waits this long for running transfers.
IDLE_WAIT_SECONDS = 0.025  # A step that computes nothing waits this long for a load.
RELAY_WAIT_SECONDS = 0.002  # A step that computes waits this long for its host's store to answer.

# For each kind of job, this has the name under which a failure is counted and the line to log.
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


class StartedJob(NamedTuple):
    """A job whose result has not been collected yet."""

    work: Work
    # The result is the seconds that the job took, or a reply, or None for a load that was sent only
    # in order to fail.
    outcome: TransferFuture
    spoiled: bool = False  # The job was still running when the caches changed.


class Worker:
    """The worker side of the connector on one rank.

    Args:
        caches: This rank's KV cache.
        relay: The connection to this host's store, used only if the scheduler side picks this rank.
        monitor: Counts and logs failures.
    """

    def __init__(self, caches: KVCaches, relay: Relay, monitor: Monitor) -> None:
        self._caches: KVCaches | None = caches  # This is None while the engine sleeps.
        self._device = caches.device
        self._relay = relay
        self._monitor = monitor
        self._transfers = transfers_for(caches.device)
        self.layout = RankLayout(self._transfers.name, caches.shapes, caches.rank, caches.heads)
        self._executor = runtime.executor("worker")
        if caches.device.type == "cpu":
            self._executor.submit(runtime.unbind)

        self._started: dict[int, StartedJob] = {}  # The keys are job ids.
        self._results: list[JobResult] = []  # The scheduler side has yet to take these.
        # vLLM has yet to take these. They map a request's id to whether its load succeeded.
        self._ended_loads: dict[str, bool] = {}

        # A JoinPool job sets the rest.
        self._groups: tuple[Group, ...] = ()
        self._parts: list[Part] = []  # This host stores these parts, one of each group.
        self._turns: dict[str, tuple[int, int]] = {}  # See `save_turns`.
        self._planes: dict[tuple[int, Part], Planes | None] = {}  # The keys are (group, part).
        self._member: handshake.Membership | None = None
        self._pool = torch.empty(0, dtype=torch.uint8)
        self._registration: Registration | None = None
        self._registered_first = False  # True if the driver accepted the pool's first piece.

    def start(self, metadata: ConnectorMetadata) -> set[int]:
        """Start a step's jobs. Call this just before the step's forward pass is launched.

        Returns the ids of the synchronous loads whose bytes that pass will see.
        """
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
            except Exception as error:  # noqa: BLE001 - The error becomes this job's result.
                outcome = _failed(error)
            self._started[job_id] = StartedJob(work, outcome)
        if metadata.idle:
            # Without this wait, vLLM would poll with empty steps, which keep the cores busy.
            # It ends with the oldest load, so that a stream can read into that batch's room.
            loads = [job.outcome for job in self._started.values() if type(job.work) is AsyncLoad]
            wait(loads[:1], IDLE_WAIT_SECONDS)
        return delivered

    def take_ended_loads(self) -> dict[str, bool]:
        """Return the requests whose loads have ended since the last call, each with its success."""
        self._collect()
        ended, self._ended_loads = self._ended_loads, {}
        return ended

    def take_results(self) -> WorkerMetadata | None:
        """Return the job results and store replies since the last call, or None without any."""
        self._collect()
        results, self._results = self._results, []
        replies = self._relay.take_replies()
        if replies:
            return WorkerMetadata(results, [replies])
        return WorkerMetadata(results) if results else None

    def attach(self, caches: KVCaches | None) -> None:
        """Use these caches from now on. Pass None to let go of them before vLLM unmaps them.

        A job that outlasts the wait may use memory that has lost its contents, so it will fail.
        """
        if not self.drain():
            for job_id, job in self._running_transfers().items():
                self._started[job_id] = job._replace(spoiled=True)
        self._caches = caches
        self._planes = {}
        self._transfers.forget_caches()
        self._own_layouts()

    def drain(self, timeout: float = DRAIN_SECONDS) -> bool:
        """Wait for all jobs that touch the cache. Returns False if some outlast `timeout`."""
        return wait([job.outcome for job in self._running_transfers().values()], timeout)

    def close(self) -> None:
        """Leave the pool and stop the threads, at the engine's shutdown."""
        # Leave only after all copies, or the server could reuse slots that they still write to.
        if self.drain(SHUTDOWN_SECONDS):
            self._leave()
        self._relay.shutdown()
        self._executor.shutdown(wait=False)

    def _running_transfers(self) -> dict[int, StartedJob]:
        """Return the unfinished jobs that touch the cache, by job id."""
        return {
            job_id: job
            for job_id, job in self._started.items()
            if not isinstance(job.work, BACKGROUND) and not job.outcome.done()
        }

    def _submit(self, work: Work, idle: bool) -> TransferFuture:
        match work:
            case Save(moves):
                return self._transfers.save(self._rank_slices(moves, saving=True), self._pool)
            case AsyncLoad(moves):
                if moves is None:
                    return runtime.finished(None)
                return self._transfers.load(self._rank_slices(moves, saving=False), self._pool)
            case SyncLoad(moves):
                return self._load_for_model(moves)
            case Compare(moves):
                return self._executor.submit(self._compare, moves)
            case JoinPool():
                return self._executor.submit(self._join, work)
            case RegisterPool():
                return self._register_rest()
            case LeavePool():
                return self._executor.submit(self._leave)
            case OpenStore():
                return runtime.spawn(partial(self._relay.open, work))
            case CallStore():
                self._relay.forward(work, IDLE_WAIT_SECONDS if idle else RELAY_WAIT_SECONDS)
                return runtime.finished(0.0)
            case NameWeights():
                return runtime.spawn(self._relay.name_weights)

    def _collect(self) -> None:
        """Turn every job that has ended into a result."""
        for job_id in [job_id for job_id, job in self._started.items() if job.outcome.done()]:
            work, outcome, spoiled = self._started.pop(job_id)
            error = outcome.exception()
            if spoiled:
                error = TimeoutError("it was still running when vLLM let go of the KV cache")
            if error:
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

    def _rank_slices(self, moves: list[Move], saving: bool) -> list[CacheSlice]:
        """Return this rank's slices of the moves: one table of runs for each group and part."""
        if not (self._caches and self._member):
            raise RuntimeError("the KV cache is not mapped")
        by_part: dict[tuple[int, Part], list[Move]] = {}
        # A move has a plain offset if the engine has one host, whose part is the whole chunk.
        for index, whole in enumerate(self._parts):
            own = [move for move in moves if move.group == index and type(move.offset) is int]
            if own:
                by_part[index, whole] = own
        # Any other move has a placement, which lists the parts that each host moves.
        for move in moves:
            if not isinstance(move.offset, int):
                for part, offset in move.offset.get(self.layout.rank.host, ()):
                    by_part.setdefault((move.group, part), []).append(move._replace(offset=offset))
        slices = []
        for (index, part), own in by_part.items():
            planes = self._planes_of(self._caches, index, part)
            if not planes:
                continue
            layout = planes.save if saving else planes.load
            if layout:
                slices.append(CacheSlice(layout, planes.runs(own)))
        return slices

    def _load_for_model(self, moves: list[Move] | None) -> TransferFuture:
        """Queue a synchronous load ahead of the model's next forward pass.

        Its chunks are verified and leased, so only the copy can fail, and that is tried again.
        """
        if moves is None:
            raise RuntimeError("the scheduler side could not plan it")
        slices = self._rank_slices(moves, saving=False)
        try:
            return self._transfers.load_for_model(slices, self._pool)
        except Exception as error:  # noqa: BLE001 - After any error, plain copies may still work.
            self._monitor.note("repeated_loads", f"repeats a load with plain copies: {error!r}")
            return self._transfers.load_plainly(slices, self._pool)

    def _compare(self, moves: list[Move]) -> list[Difference]:
        assert self._caches
        layers = {g: self._caches.layers_by_address(g) for g in {move.group for move in moves}}
        chunks = [
            [
                ChunkSlice(*each, layers[move.group])
                for each in self._rank_slices([move], saving=False)
            ]
            for move in moves
        ]
        return compare(chunks, self._pool)

    def _join(self, join: JoinPool) -> float:
        """Map the pool. Returns the seconds that this rank takes to load its slice of one GiB."""
        self._leave()
        host = self.layout.rank.host
        ticket = join.tickets[host]
        near = [each for each in join.ranks if each.rank.host == host]
        member = handshake.join(ticket.address, ticket.token)
        self._member = member
        if member.ticket != ticket:
            self._leave()
            raise StoreError("the store has restarted since")
        pool = torch.frombuffer(member.pool, dtype=torch.uint8)
        self._pool = pool
        self._groups = join.groups
        self._turns = save_turns(self.layout, near)
        self._parts = [Part.held_by(group, near) for group in join.groups]
        registration = Registration(pool, self._device)
        self._registration = registration
        self._registered_first = runtime.spawn(registration.first).result()
        layouts = self._own_layouts()
        # The kernels are compiled and checked now, while a failure costs no request.
        self._transfers.start(layouts, registration)
        if not layouts:
            return 0.0
        link_rate = self._transfers.measure_link(pool)
        own_bytes = sum(layout.row_bytes for layout in layouts)
        return (1 << 30) * own_bytes / sum(group.row_bytes for group in join.groups) / link_rate

    def _register_rest(self) -> TransferFuture:
        outcome = runtime.spawn(partial(_register, self._registration, self._registered_first))
        # On a CPU the pages are only faulted in, and nothing needs to wait for that.
        return runtime.finished(0.0) if self._device.type == "cpu" else outcome

    def _own_layouts(self) -> list[Layout]:
        """Build and return the layouts of this host's parts, so that no load has to build them."""
        caches = self._caches
        if not caches:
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
        self._member = None
        self._registration = None
        self._pool = self._pool.new_empty(0)


def wait(jobs: Sequence[TransferFuture], timeout: float) -> bool:
    """Wait for the jobs, and return whether all of them have ended within `timeout` seconds."""
    deadline = runtime.now() + timeout
    try:
        for job in jobs:
            job.exception(max(deadline - runtime.now(), 0.0))
    except FutureTimeout:
        return False
    return True


def _failed(error: Exception) -> TransferFuture:
    outcome: Future[None] = Future()
    outcome.set_exception(error)
    return outcome


def _register(registration: Registration | None, registered_first: bool) -> float | None:
    if not (registration and registration.rest() and registered_first):
        raise RuntimeError("the driver refused")
    if registration.registered == len(registration.pool):
        log.info("UCM has host-registered its whole pool")
    return 0.0
