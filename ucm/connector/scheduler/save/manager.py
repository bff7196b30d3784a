"""Takes computed blocks to the store: reserve slots, have the workers fill them, commit."""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ucm import runtime
from ucm.connector.keys.extra_keys import ExtraKeysReader
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.metadata import Move, Save
from ucm.connector.scheduler.jobs import TransferJob, TransferJobs
from ucm.connector.scheduler.observer import Observer, Observers
from ucm.connector.scheduler.save.block_refs import BlockRefs, Pieces
from ucm.connector.scheduler.save.recent import RecentSaves
from ucm.connector.scheduler.state import RequestState
from ucm.connector.scheduler.store_link import StoreLink
from ucm.metrics import UnsavedReason
from ucm.monitor import Monitor
from ucm.store.calls import Call, Caller
from ucm.store.catalog import salt_label
from ucm.store.generation import name_of
from ucm.store.messages import Ping
from ucm.store.protocol import MAX_KEYS, STORED, NewChunk, Reserved

MAX_SAVES = 1024  # At most this many saves are queued or under way.
MAX_PIECES = 2048  # One reservation has at most this many chunks.
PATIENCE_SECONDS = 2.0  # A save waits this long for room in the pool, if vLLM has blocks to spare.
RETRY_SECONDS = 0.005  # The pause between two tries to find room in the pool.
HURRY_SECONDS = 0.005  # With urgent saves, a step waits this long after asking for slots.
RECEIPT_SECONDS = 0.1  # The store gets this long to show that it has the last commit.


class SaveOptions(NamedTuple):
    """What is fixed about an engine's saves."""

    labels: dict[str, str]  # These go into each chunk's header.
    urgent: bool  # Another engine waits for the saves, as a decoder does for a prefiller's.
    # This takes saves back after an update of weights, where data-parallel ranks share experts.
    recent: RecentSaves | None


@dataclass(eq=False)
class QueuedSave:
    """Chunks of one request that have no slots yet."""

    state: RequestState
    chain: list[bytes]  # The keys of the request's whole chunks, and then of this save's others.
    new: list[NewChunk]  # There is one for each of `pieces`, in the same order.
    pieces: Pieces
    deadline: float  # If it has found no room by this time, it is dropped.
    confirmed: Future[bool] | None  # Whether its adapter's files are still those that were hashed.
    reservation: Call[Reserved] | None = None
    retry_at: float = 0.0


@dataclass(eq=False)
class Filling:
    """Slots that the workers are filling."""

    state: RequestState
    connection: Caller
    reservation: Call[Reserved]
    pieces: Pieces
    size: int  # The bytes of all its chunks.
    began: float
    keys: list[bytes]
    is_stale: bool = False  # The weights that computed it may not be those of its keys.


class SaveManager:
    """Holds a save's blocks until every rank has copied them, or until the save is dropped."""

    def __init__(
        self,
        layout: ChunkLayout,
        link: StoreLink,
        jobs: TransferJobs,
        block_refs: BlockRefs,
        extra_keys: ExtraKeysReader,
        observers: Observers,
        options: SaveOptions,
        monitor: Monitor,
    ) -> None:
        self._layout = layout
        self._link = link
        self._jobs = jobs
        self._block_refs = block_refs
        self._extra_keys = extra_keys
        self._observers = observers
        self._monitor = monitor
        self._labels = options.labels
        self._urgent = options.urgent
        self._recent = options.recent
        self.crowded = False  # vLLM needs its blocks, so no save may wait for room.
        self._queue: list[QueuedSave] = []
        self._filling: dict[Filling, None] = {}
        self._finishing: list[RequestState] = []  # These requests have ended, and have saves left.
        self._reserved_at = 0.0  # When slots were last asked for.
        self._has_committed = False  # A commit has been sent that the store may not have yet.

    def add(self, state: RequestState, pieces: Pieces) -> None:
        """Queue a save of these chunks of a request. It takes over the references on the blocks."""
        layout = self._layout
        chain = state.chain
        saves = state.saves
        assert chain
        pieces = dict(sorted(pieces.items(), key=lambda item: item[0].stop))
        # The save's chain also names the whole chunks that the store had already.
        end = max([saves.saved, *(span.stop for span in pieces)]) // layout.chunk * layout.chunk
        listed = len(saves.keys) // max(len(layout.full), 1) * layout.chunk
        whole = [chain.key(span) for span in layout.spans(end, layout.full, after=listed)]
        labels = self._header_labels(state, chain.root)
        new = [
            NewChunk(chain.key(span), layout.length(span), layout.description(span, labels))
            for span in pieces
        ]
        keys = saves.note_keys(whole, [chunk.key for chunk in new])
        for span, chunk in zip(pieces, new, strict=True):
            if span.stop % layout.chunk:
                saves.note_tail(span.stop, chunk.key)
        confirmed = self._extra_keys.confirm(state.extra_keys.result())
        save = QueuedSave(state, keys, new, pieces, runtime.now() + PATIENCE_SECONDS, confirmed)
        self._queue.append(save)
        if len(self._queue) + len(self._filling) > MAX_SAVES or len(keys) > MAX_KEYS:
            self._drop(save, "too many wait already")

    def finish(self, state: RequestState) -> None:
        """Retire a request that has ended, as soon as its saves have ended too."""
        self._finishing.append(state)
        self.advance()

    def busy(self) -> bool:
        return bool(self._queue or self._filling or self._finishing)

    def owes_store(self) -> bool:
        """Whether saves are under way. If not, it waits a moment for the last commit to land."""
        if self.busy():
            return True
        connection = self._link.ready
        if connection and self._has_committed:
            # A thread sends the messages. They arrive in order, so an answer vouches for them all.
            connection.poll_until(connection.ask(Ping()), runtime.now() + RECEIPT_SECONDS)
        self._has_committed = False
        return False

    def weights_changed(self) -> None:
        """Undo the recent saves, if other ranks may have had the new weights for a while."""
        if not self._recent:
            return
        self._abandon(None)
        for filling in self._filling:
            filling.is_stale = True
        self._recent.take_back()
        self.advance()

    def advance(self) -> None:
        """Go on as far as the store's replies allow."""
        if self._recent and self._recent.has_unsent and self._link.ready:
            self._recent.send(self._link.ready)
        if not (self._queue or self._finishing):
            return
        waiting: set[RequestState] = set()  # These requests have a save that cannot go on yet.
        connection = self._link.ready
        if not connection:
            for save in self._queue:
                if save.pieces:
                    save.state.saves.stop(UnsavedReason.UNAVAILABLE)
            self._abandon(None if self._link.in_handoff else "the store has ended")
        # A request's saves go in order, so that a dropped one leaves no hole before a later one.
        for save in list(self._queue):
            if connection and save.state not in waiting and not self._advance(save, connection):
                waiting.add(save.state)
        finishing = self._finishing
        if finishing:
            waiting.update(filling.state for filling in self._filling)
            self._finishing = [state for state in finishing if state in waiting]
            for state in finishing:
                if state not in waiting:
                    self._retire(state, connection)

    def hurry(self) -> None:
        """Wait a moment for the slots of urgent saves. Call this after `advance`, within a step.

        Without this, what one step has computed would be copied only after the next.
        """
        connection = self._link.ready
        if not (self._urgent and connection):
            return
        asked = filter(None, (save.reservation for save in self._queue))
        awaited = [call for call in asked if not call.relayed]
        if awaited:
            for call in awaited:
                connection.poll_until(call, self._reserved_at + HURRY_SECONDS)
            self.advance()

    def drain(self, seconds: float) -> None:
        """End all transfers without steps, which gives vLLM the saves' blocks back.

        Saves that have no slots within `seconds` are dropped.
        """
        deadline = runtime.now() + seconds
        pending = bool(self._queue or self._jobs.busy())
        while pending:
            if self._queue and not self._link.local_store:
                # Replies from other hosts come only with `exchange`, so the poll would not wait.
                runtime.sleep(RETRY_SECONDS)
            self._link.poll(RETRY_SECONDS if self._queue else 0.0)
            self.advance()
            if runtime.now() > deadline:
                self._abandon("the engine could not wait for it")
            if self._jobs.exchange(self._jobs.take(), drain=True):
                # The workers are idle, though some results may travel with a step in flight.
                for filling in self._filling:
                    self._block_refs.remove(filling.pieces)
                    filling.pieces = {}
            pending = bool(self._queue or self._jobs.unsent)
        self.advance()

    def frees_blocks(self) -> bool:
        """Whether the end of a save will give vLLM a block back."""
        saves: list[QueuedSave | Filling] = [*self._queue, *self._filling]
        return any(self._block_refs.is_sole_holder_of_any(save.pieces) for save in saves)

    def _header_labels(self, state: RequestState, root: bytes) -> dict[str, str]:
        """What the headers of a request's chunks say about whose they are."""
        labels = self._labels | {"generation": name_of(root)}
        if state.request.cache_salt:
            labels["salt"] = salt_label(state.request.cache_salt)
        request_labels = state.extra_keys.result().labels
        if request_labels:
            labels["request_labels"] = " ".join(request_labels)
        return labels

    def _advance(self, save: QueuedSave, connection: Caller) -> bool:
        """Take a save one stage further. Return True once it has left the queue."""
        now = runtime.now()
        if not save.reservation:
            if not save.state.saves.enabled:
                return self._drop(save, None)  # An earlier one was dropped, with its reason.
            if save.confirmed and not save.confirmed.done():
                if now > save.deadline:
                    return self._drop(save, "its adapter cannot be checked")
                return False
            if save.confirmed and not save.confirmed.result():
                return self._drop(save, "its adapter's files have changed")
            if now < save.retry_at:
                return False
            save.reservation = connection.reserve(save.chain, save.new[:MAX_PIECES], self._urgent)
            self._reserved_at = now
        reservation = save.reservation
        if not reservation.done:
            return False
        if not reservation.result:
            return self._drop(save, reservation.error)
        offsets, room_soon = reservation.result
        if offsets is None:  # Saves are paused, which is no fault.
            connection.release(reservation)
            save.state.saves.stop(UnsavedReason.PAUSED)
            return self._drop(save, None)
        self._fill(save, reservation, offsets, connection)
        save.reservation = None
        if not save.pieces:
            self._queue.remove(save)
            return True
        if offsets:
            save.deadline = now + PATIENCE_SECONDS
        if len(offsets) < MAX_PIECES:  # The pool had no room for the rest.
            if not room_soon or now > save.deadline or (self.crowded and not self._urgent):
                return self._drop(save, "cpu_size has no room, or the disk is slower than prefill")
            save.retry_at = now + RETRY_SECONDS
        return False

    def _fill(
        self,
        save: QueuedSave,
        reservation: Call[Reserved],
        offsets: list[int],
        connection: Caller,
    ) -> None:
        """Have the workers copy those of the save's first chunks that the store lacks."""
        moves = []
        keys = []
        stored: Pieces = {}
        copied: Pieces = {}
        for span, new, offset in zip(list(save.pieces), save.new, offsets, strict=False):
            blocks = save.pieces.pop(span)
            if offset == STORED:
                stored[span] = blocks
            else:
                copied[span] = blocks
                keys.append(new.key)
                rows = self._layout.rows(span)
                moves.append(Move(span.group, offset, rows, 0, rows, [b.block_id for b in blocks]))
        del save.new[: len(offsets)]
        if stored:
            self._block_refs.remove(stored)
        if not moves:
            connection.release(reservation)
            return
        size = sum(map(self._layout.length, copied))
        filling = Filling(save.state, connection, reservation, copied, size, runtime.now(), keys)
        self._filling[filling] = None
        self._jobs.add(Save(moves), partial(self._filled, filling))

    def _filled(self, filling: Filling, job: TransferJob) -> None:
        """Commit the chunks if every rank has written its slice of them."""
        del self._filling[filling]
        self._block_refs.remove(filling.pieces)
        if filling.is_stale:
            filling.connection.release(filling.reservation)
        elif job.good:
            filling.connection.commit(filling.reservation)
            self._has_committed = True
            if self._recent:
                self._recent.add(filling.keys)
            self._monitor.moved("memory", "write", filling.size, runtime.now() - filling.began)
        else:
            filling.connection.release(filling.reservation)
            filling.state.saves.stop()
            self._monitor.count("dropped_saves")

    def _retire(self, state: RequestState, connection: Caller | None) -> None:
        """Tell the eviction policy, and the observers, of a request whose saves have ended."""
        state.retire()
        saves = state.saves
        if not 0 < len(saves.keys) + len(saves.ends) <= MAX_KEYS:
            connection = None
        if connection and not self._urgent:  # Urgent chunks stay in use, for the other engine.
            reply_tokens = state.request.num_output_tokens
            connection.finish(saves.keys, saves.ends, reply_tokens, state.session)
        self._observers.notify(Observer.retired, state, connection)

    def _abandon(self, reason: str | None) -> None:
        """Drop all saves that the workers have not been given."""
        for save in list(self._queue):
            if self._link.connection and save.reservation:
                self._link.connection.release(save.reservation)
            self._drop(save, reason)

    def _drop(self, save: QueuedSave, reason: str | None) -> bool:
        """Give up a queued save, as a fault if there is a `reason`. Always returns True."""
        self._queue.remove(save)
        self._block_refs.remove(save.pieces)
        if save.pieces and reason:
            save.state.saves.stop()  # What follows a missing chunk could never hit.
            self._monitor.count("dropped_saves")
            self._monitor.note("dropped_saves", f"dropped a save: {reason}")
        return True
