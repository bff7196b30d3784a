"""Takes computed blocks to the store: reserve slots, have the workers fill them, commit."""

from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count

from ucm import runtime
from ucm.connector.keys.extra_keys import ExtraKeysReader
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.metadata import Move
from ucm.connector.scheduler.save.block_refs import BlockRefs
from ucm.connector.scheduler.state import Pieces, RequestState
from ucm.monitor import Monitor
from ucm.store.catalog import salt_label
from ucm.store.connection import Call, Connection
from ucm.store.protocol import MAX_KEYS, STORED, NewChunk

MAX_SAVES = 1024  # Queued and under way.
MAX_PIECES = 2048  # In one reservation.
PATIENCE_SECONDS = 2.0  # For room in the pool, while vLLM has blocks to spare.
RETRY_SECONDS = 0.005


@dataclass(eq=False)
class Save:
    state: RequestState
    chain: list[bytes]
    new: list[NewChunk]  # In the order of `pieces`.
    pieces: Pieces
    deadline: float
    confirmed: Future[bool] | None
    reservation: Call | None = None
    retry_at: float = 0.0


@dataclass(eq=False)
class Copy:
    """Slots that the workers are filling."""

    save: Save
    reservation: Call
    pieces: Pieces
    pending_count: int
    size: int
    began: float
    good: bool = True


class SaveManager:
    def __init__(
        self,
        layout: ChunkLayout,
        block_refs: BlockRefs,
        ranks: int,
        extra_keys: ExtraKeysReader,
        monitor: Monitor,
        labels: dict[str, str],
        urgent: bool,
    ) -> None:
        """`labels` go into each header. Saves are `urgent` if a decoder waits for them."""
        self._labels, self._urgent = labels, urgent
        self._layout, self._block_refs, self._ranks = layout, block_refs, ranks
        self._extra_keys, self._monitor = extra_keys, monitor
        self._numbers = count()
        self.crowded = False  # vLLM needs its blocks, so no save may wait for room.
        self._ended: list[RequestState] = []  # With saves still under way.
        self.queue: list[Save] = []
        self.copies: dict[int, Copy] = {}
        self.moves: dict[int, list[Move]] = {}  # For the next plan.

    def add(self, state: RequestState, pieces: Pieces) -> None:
        """Takes over the pieces' pins."""
        layout, chain = self._layout, state.chain
        assert chain
        pieces = dict(sorted(pieces.items(), key=lambda item: item[0].stop))
        end = max([state.saved, *(span.stop for span in pieces)]) // layout.chunk * layout.chunk
        if layout.full:
            listed = len(state.keys) // len(layout.full) * layout.chunk
            state.keys += map(chain.key, layout.spans(end, layout.full, after=listed))
        salt = state.request.cache_salt
        labels = self._labels | ({"salt": salt_label(salt)} if salt else {})
        new = [
            NewChunk(chain.key(s), layout.length(s), layout.description(s, labels)) for s in pieces
        ]
        keys = list(dict.fromkeys([*state.keys, *(chunk.key for chunk in new)]))
        state.ends += keys[len(state.keys) :]
        deadline = runtime.now() + PATIENCE_SECONDS
        save = Save(
            state, keys, new, pieces, deadline, self._extra_keys.confirm(state.extra_keys.result())
        )
        self.queue.append(save)
        if len(self.queue) + len(self.copies) > MAX_SAVES or len(keys) > MAX_KEYS:
            self._drop(save, "too many wait already")

    def end(self, state: RequestState) -> None:
        if 0 < len(state.keys) + len(state.ends) <= MAX_KEYS:
            self._ended.append(state)

    def busy(self) -> bool:
        return bool(self.queue or self._ended)

    def advance(self, connection: Connection) -> list[RequestState]:
        """Returns the requests that have ended, and whose last save now has."""
        waiting: set[RequestState] = (
            set()
        )  # A request's saves go in order, so that a drop leaves no hole.
        for save in list(self.queue):
            if save.state not in waiting and not self._advance(save, connection):
                waiting.add(save.state)
        waiting.update(copy.save.state for copy in self.copies.values())
        ended, self._ended = self._ended, [state for state in self._ended if state in waiting]
        return [state for state in ended if state not in waiting]

    def copied(self, number: int, good: bool, connection: Connection) -> None:
        """A chunk counts only when every rank has written its share."""
        copy = self.copies[number]
        copy.pending_count -= 1
        copy.good &= good
        if copy.pending_count:
            return
        del self.copies[number]
        self._block_refs.remove(copy.pieces)
        if copy.good:
            connection.commit(copy.reservation)
            self._monitor.moved("memory", "write", copy.size, runtime.now() - copy.began)
        else:
            connection.release(copy.reservation)
            copy.save.state.saving = False
            self._monitor.count("dropped_saves")

    def release_copied_blocks(self) -> None:
        """For when the workers are known to be idle, though their reports are still on the way."""
        for copy in self.copies.values():
            self._block_refs.remove(copy.pieces)
            copy.pieces = {}

    def abandon(self, connection: Connection | None, reason: str) -> None:
        """Drop all that the workers have not been given."""
        self._ended.clear()
        for save in list(self.queue):
            if connection and save.reservation:
                connection.release(save.reservation)
            self._drop(save, reason)

    def frees_blocks(self) -> bool:
        jobs: list[Save | Copy] = [*self.queue, *self.copies.values()]
        return any(self._block_refs.are_last(job.pieces) for job in jobs)

    def _advance(self, save: Save, connection: Connection) -> bool:
        """True once the save has left the queue."""
        now = runtime.now()
        if not save.reservation:
            if not save.state.saving:
                return self._drop(save, None)  # An earlier one was, with its reason.
            if save.confirmed and not save.confirmed.done():
                return now > save.deadline and self._drop(save, "its adapter cannot be checked")
            if save.confirmed and not save.confirmed.result():
                return self._drop(save, "its adapter's files have changed")
            if now < save.retry_at:
                return False
            new = save.new[:MAX_PIECES]
            save.reservation = connection.call("reserve", save.chain, new, self._urgent)
        reservation = save.reservation
        if not reservation.done:
            return False
        if reservation.error:
            return self._drop(save, reservation.error)
        offsets, room_soon = reservation.result
        if offsets is None:  # Saves are paused, which is no fault.
            connection.release(reservation)
            save.state.saving = False
            return self._drop(save, None)
        self._start_copy(save, reservation, offsets, connection)
        save.reservation = None
        if not save.pieces:
            self.queue.remove(save)
            return True
        if offsets:
            save.deadline = now + PATIENCE_SECONDS
        if len(offsets) < MAX_PIECES:
            if not room_soon or now > save.deadline or (self.crowded and not self._urgent):
                return self._drop(save, "cpu_size has no room, or the disk is slower than prefill")
            save.retry_at = now + RETRY_SECONDS
        return False

    def _start_copy(
        self, save: Save, reservation: Call, offsets: list[int], connection: Connection
    ) -> None:
        moves = []
        stored: Pieces = {}
        copied: Pieces = {}
        for span, offset in zip(list(save.pieces), offsets, strict=False):
            blocks = save.pieces.pop(span)
            (stored if offset == STORED else copied)[span] = blocks
            if offset != STORED:
                rows = self._layout.rows(span)
                moves.append(Move(span.group, offset, rows, 0, rows, [b.block_id for b in blocks]))
        del save.new[: len(offsets)]
        self._block_refs.remove(stored)
        if moves:
            number = next(self._numbers)
            size = sum(map(self._layout.length, copied))
            self.copies[number] = Copy(save, reservation, copied, self._ranks, size, runtime.now())
            self.moves[number] = moves
        else:
            connection.release(reservation)

    def _drop(self, save: Save, reason: str | None) -> bool:
        self.queue.remove(save)
        self._block_refs.remove(save.pieces)
        if save.pieces and reason:
            save.state.saving = False  # What follows a missing chunk could never hit.
            self._monitor.count("dropped_saves")
            self._monitor.note("dropped_saves", f"dropped a save: {reason}")
        return True
