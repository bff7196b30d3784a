"""Carries messages to the store of another host, and its replies back.

They travel with the engine's steps, to a rank on that host which relays them. So UCM needs no
listener of its own on the network.
"""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import cast

from ucm import runtime
from ucm.connector.layout.groups import Rank
from ucm.connector.layout.parts import host_name
from ucm.connector.metadata import CallStore, OpenedStore, OpenStore, StoreReplies
from ucm.connector.scheduler.jobs import TransferJob, TransferJobs
from ucm.store.connection import Channel
from ucm.store.protocol import StoreError

log = logging.getLogger("vllm.ucm")

STEP_SECONDS = 0.1  # The most that one engine step counts towards a store's silence.


class RelayedWire:
    """The `Channel` to the store on the host of the rank `relay`."""

    def __init__(self, jobs: TransferJobs, relay: Rank, store: OpenedStore) -> None:
        self.ticket = store.ticket
        self.pool_size = store.pool_size
        self.pool = memoryview(b"")  # That host's pool cannot be mapped here.
        self._jobs = jobs
        self._relay = relay
        self._replies: deque[bytes] = deque()
        self._broken = False
        self._handed_off = False
        self._batch: TransferJob | None = None  # The last job with messages.
        self._clock = 0.0
        self._clock_read_at = runtime.now()
        jobs.inboxes[self.ticket.token] = self._hear

    def send(self, message: bytes) -> bool:
        self._next_batch().messages.append(message)
        return True

    def hurry(self) -> None:
        """Have the relay wait a moment for the reply to what has just been sent."""
        self._next_batch().awaited = True

    def receive(self, timeout: float) -> bytes | None:
        """Return the next reply without waiting, since one comes only with a step's output."""
        return self._replies.popleft() if self._replies else None

    def now(self) -> float:
        """Read a clock that runs only while messages can travel.

        With it, a store is not blamed for the engine's long steps.
        """
        now = runtime.now()
        self._clock += min(now - self._clock_read_at, STEP_SECONDS)
        self._clock_read_at = now
        return self._clock

    def broken(self) -> bool:
        return self._broken

    def was_handed_off(self) -> bool:
        return self._handed_off

    def watch(self, on_end: Callable[[], None]) -> None:
        """Do nothing, because the store's end shows only in the engine's next step."""

    def kill_server(self) -> None:
        self._next_batch().kill = True

    def close(self) -> None:
        self._next_batch().close = True
        self._jobs.inboxes.pop(self.ticket.token, None)

    def _next_batch(self) -> CallStore:
        if not self._batch or self._batch.sent:
            self._batch = self._jobs.add(CallStore(self._relay, self.ticket.token), self._sent)
        return cast(CallStore, self._batch.work)

    def _sent(self, job: TransferJob) -> None:
        self._broken |= not job.good

    def _hear(self, replies: StoreReplies) -> None:
        self._replies += replies.messages
        self._broken |= replies.broken
        self._handed_off |= replies.handed_off


def dial(jobs: TransferJobs, relay: Rank, engine_id: str) -> Future[Channel]:
    """Have a rank start its host's store, or reach it."""
    dialing: Future[Channel] = Future()

    def opened(job: TransferJob) -> None:
        if isinstance(job.reply, OpenedStore):
            log.info("UCM on %s: %s", host_name(relay.host), job.reply.description)
            dialing.set_result(RelayedWire(jobs, relay, job.reply))
        else:
            dialing.set_exception(StoreError(f"on {host_name(relay.host)}: {job.reply}"))

    jobs.add(OpenStore(relay, engine_id), opened)
    return dialing
