"""The worker side: carries out plans on two threads, one for loads and one for saves."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import torch

from ucm import runtime
from ucm.connector import compat
from ucm.connector.layout.groups import Group, RankLayout
from ucm.connector.metadata import ConnectorMetadata, Move, Setup, WorkerMetadata
from ucm.connector.worker.kv_caches import KVCaches, Planes
from ucm.kernels import host_memory
from ucm.kernels.streams import Event
from ucm.kernels.transfer import transfers_for
from ucm.monitor import Monitor
from ucm.store import handshake
from ucm.store.protocol import StoreError

SHUTDOWN_SECONDS = 3.0  # vLLM gives a worker five.
DRAIN_SECONDS = 60.0
IDLE_WAIT_SECONDS = 0.025


class Worker:
    def __init__(self, caches: KVCaches, monitor: Monitor) -> None:
        self._caches: KVCaches | None = caches  # None while the engine sleeps.
        self._device, self._monitor = caches.device, monitor
        self._transfers = transfers_for(caches.device)
        self._load_lane, self._save_lane = runtime.lane("load"), runtime.lane("save")
        for lane in (self._load_lane, self._save_lane) if caches.device.type == "cpu" else ():
            lane.submit(runtime.unbind)
        self._joins: dict[handshake.Ticket, Future[bool]] = {}
        self._loads: dict[str, Future[bool]] = {}
        self._parts: dict[int, Future[bool]] = {}
        self._saves: dict[int, Future[bool]] = {}
        self._groups: tuple[Group, ...] = ()
        self._planes: list[Planes | None] = []
        self._member: handshake.Membership | None = None
        self._pool = torch.empty(0, dtype=torch.uint8)
        self._registered = False
        self._unreported = [RankLayout(self._transfers.kernel.name, caches.shapes)]

    def start(self, plan: ConnectorMetadata) -> None:
        """Call before the step's forward pass is launched, so that no move waits for that pass."""
        if plan.setup:
            self._joins[plan.setup.ticket] = self._load_lane.submit(self._join, plan.setup)
        if not (plan.loads or plan.saves or plan.parts):
            return
        after = self._transfers.mark()
        for request, moves in plan.loads.items():
            self._loads[request] = self._load_lane.submit(self._move, moves, after, saving=False)
        for number, moves in plan.parts.items():
            self._parts[number] = self._load_lane.submit(self._move, moves, after, saving=False)
        for number, moves in plan.saves.items():
            self._saves[number] = self._save_lane.submit(self._move, moves, after, saving=True)
        if plan.idle:  # Or vLLM would poll with empty steps, which take the cores.
            wait([*self._loads.values(), *self._parts.values()], IDLE_WAIT_SECONDS)

    def finished_loads(self) -> list[tuple[str, bool]]:
        return self._finished(self._loads, "failed_loads", "could not load into the KV cache")

    def report(self) -> WorkerMetadata | None:
        shares, self._unreported = self._unreported, []
        joined = self._finished(self._joins, "failed_joins", "could not map the pool")
        saved = self._finished(self._saves, "failed_saves", "could not save from the KV cache")
        parts = self._finished(self._parts, "failed_loads", "could not load into the KV cache")
        loaded = self.finished_loads() if compat.IS_LEGACY else []
        events = (shares, joined, saved, parts, loaded)
        return WorkerMetadata(*events) if any(events) else None

    def attach(self, caches: KVCaches | None) -> None:
        """Use these caches from now on. None lets go of them, before their memory is unmapped."""
        self.drain()
        self._caches, self._planes = caches, []
        self._transfers.forget()
        self._find_planes()

    def drain(self, timeout: float = DRAIN_SECONDS) -> bool:
        """Whether all that was started has ended."""
        kinds = (self._joins, self._loads, self._parts, self._saves)
        return not wait([job for jobs in kinds for job in jobs.values()], timeout).not_done

    def close(self) -> None:
        # The session must outlast any copy, or the server would reuse slots that are being written.
        if self.drain(SHUTDOWN_SECONDS):
            self._leave()
        self._load_lane.shutdown(wait=False)
        self._save_lane.shutdown(wait=False)

    def _finished(self, jobs: dict[Any, Future[bool]], kind: str, what: str) -> list[Any]:
        finished = []
        for name in [name for name, job in jobs.items() if job.done()]:
            job = jobs.pop(name)
            if error := job.exception():
                self._monitor.note(kind, f"{what}: {error!r}")
            finished.append((name, not error and job.result()))
        return finished

    def _move(self, moves: list[Move] | None, after: Event, saving: bool) -> bool:
        if moves is None:
            return False
        if not self._planes:
            raise RuntimeError("the KV cache is not mapped")
        for index, planes in enumerate(self._planes):
            if planes and (layout := planes.save if saving else planes.load):
                chunks = [planes.runs(move) for move in moves if move.group == index]
                if chunks:
                    transfer = self._transfers.save if saving else self._transfers.load
                    with torch.inference_mode():  # vLLM may have made the cache in this mode.
                        transfer(layout, chunks, self._pool, after)
        return True

    def _join(self, setup: Setup) -> bool:
        self._leave()
        member = self._member = handshake.join(setup.ticket.address, setup.ticket.token)
        if member.ticket != setup.ticket:
            self._leave()
            raise StoreError("the store has restarted since")
        self._pool = torch.frombuffer(member.pool, dtype=torch.uint8)
        self._groups, device = setup.groups, self._device
        self._find_planes()
        faulted_in = runtime.spawn(partial(host_memory.prefault, self._pool, device))
        if device.type != "cpu":
            faulted_in.result()
            self._registered = runtime.spawn(
                partial(host_memory.register, self._pool, device)
            ).result()
            if not self._registered:
                self._monitor.note(
                    "unpinned", "could not pin its pool, so transfers will be slower"
                )
            self._rehearse()
        return True

    def _find_planes(self) -> None:
        if self._caches and not self._planes:
            self._planes = [self._caches.planes(*group) for group in enumerate(self._groups)]

    def _rehearse(self) -> None:
        """Compile the kernels and allocate the rings now, while a failure costs no request."""
        transfers: tuple[Callable[..., None], ...] = (self._transfers.save, self._transfers.load)
        for planes, group in zip(self._planes, self._groups, strict=False):
            if planes:
                rows = group.block_rows
                # Block 0 is vLLM's null block. It is read, and gets its own bytes back.
                runs = [planes.runs(Move(0, 0, rows, 0, rows, [0]))]
                scratch = torch.empty(rows * group.row_bytes, dtype=torch.uint8)
                with torch.inference_mode():
                    for transfer in transfers:
                        transfer(planes.load, runs, scratch, self._transfers.mark())

    def _leave(self) -> None:
        if self._registered:
            host_memory.unregister(self._pool)
        if self._member:
            self._member.close()
        self._member, self._registered, self._pool = None, False, self._pool.new_empty(0)
