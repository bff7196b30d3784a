"""Decides what each request saves, and holds those blocks from the step that will compute them.

A block is held as its tokens are scheduled, because by the time they are computed vLLM may have
freed it: it left a window, or its request ended. Nothing is saved before it is computed.
"""

from collections.abc import Iterable
from typing import Any

from ucm.connector import compat
from ucm.connector.grid import Grid, Span
from ucm.connector.pins import Pins
from ucm.connector.saver import Saver
from ucm.connector.track import Block, Hold, Pieces, Track

# From vLLM: a group, a block, and the token after which that block is the state.
Offer = tuple[int, int, int]
Known = dict[tuple[int, int], Block]  # By group and index, in place of the request's block table.


class Holder:
    def __init__(self, grid: Grid, manager: Any, pins: Pins, saver: Saver, drafts: bool) -> None:
        self._grid, self._manager, self._pins, self._saver = grid, manager, pins, saver
        self._drafts = drafts
        self._tracks: dict[Track, None] = {}  # Those with holds that are not computed yet.
        self._anchored: dict[Track, None] = {}

    def hold(self, track: Track, start: int, end: int, offers: Iterable[Offer]) -> None:
        """This step computes the tokens from `start` to `end`."""
        grid, content = self._grid, track.content.result()
        keyable = track.save_limit(grid.lookahead)
        limit = keyable - grid.lookahead
        whole = min(end, limit) // grid.chunk * grid.chunk
        if whole > track.held:
            self._add(track, whole, grid.spans(whole, grid.full, after=track.held))
            track.held = whole
        prompt = grid.reach(track.request.num_prompt_tokens, keyable)
        for point, known in sorted(self._points(track, start, end, prompt, offers).items()):
            if not track.point < point <= limit or any(point in s for s in content.unbroken):
                continue
            if self._keeps(track, point, prompt):
                self._add(track, point, self._end_spans(point), known)
            elif point > prompt:
                firsts = [(group, grid.first_needed(group, point)) for group in grid.local]
                spans = [Span(g, first, min(first + grid.block, point)) for g, first in firsts]
                self._add(track, point, spans, known, is_anchor=True)
            track.point = point
        step = grid.block if grid.local else grid.chunk
        track.due = min(end // step * step + step, prompt if end < prompt else 1 << 40)

    def ripen(self) -> None:
        for track in list(self._tracks):
            self._hand_over(track, self._ripe(track))

    def finish(self, track: Track) -> None:
        """Save up to the request's last computed token, while it still has its blocks."""
        grid, pieces = self._grid, self._ripe(track)
        if (
            track.saving
            and track.chain
            and track.began is not None
            and track.computed > track.began
        ):
            content = track.content.result()
            keyable = min(track.request.num_tokens, track.save_limit(grid.lookahead))
            end = min(track.computed, keyable - grid.lookahead) // grid.grain * grid.grain
            spans = grid.spans(end // grid.chunk * grid.chunk, grid.full, after=track.saved)
            known: Known = {}
            if track.anchor:
                spans += self._end_spans(track.anchor.end)
                for (group, first, _), blocks in track.anchor.pieces.items():
                    index = first // grid.groups[group].block_tokens
                    known |= {(group, index + i): block for i, block in enumerate(blocks)}
            elif (
                not grid.local and end > track.saved and all(end not in s for s in content.unbroken)
            ):
                spans += self._end_spans(end)
            if last := self._take(
                track, [span for span in spans if span not in (pieces or {})], known
            ):
                pieces = (pieces or {}) | last
        self._hand_over(track, pieces)
        self.drop(track)

    def drop(self, track: Track) -> None:
        """Let go of all that is not computed yet: the request has ended or starts over."""
        for hold in track.holds:
            self._pins.remove(hold.pieces)
        track.holds.clear()
        self._tracks.pop(track, None)
        self._set_anchor(track, None)
        track.point = min(track.point, track.saved)
        track.held = min(track.held, track.saved // self._grid.chunk * self._grid.chunk)
        track.due = 0

    def drop_all(self) -> None:
        for track in [*self._tracks, *self._anchored]:
            self.drop(track)

    def shed(self) -> None:
        """vLLM is out of blocks: give up those that only a guess, or a preempted request, holds."""
        for track in list(self._anchored):
            self._set_anchor(track, None)
        for track in [track for track in self._tracks if not track.request.num_computed_tokens]:
            self.drop(track)

    def _points(
        self, track: Track, start: int, end: int, prompt: int, offers: Iterable[Offer]
    ) -> dict[int, Known]:
        """The tokens at which this step lets a later request resume."""
        grid = self._grid
        if not grid.local:
            return {prompt: {}} if prompt <= end else {}
        if not grid.states:
            periodic = range(start + -start % grid.checkpoint, end + 1, grid.checkpoint)
            points = [*periodic, prompt, end // grid.block * grid.block]
            return {point: {} for point in points if start <= point <= end}
        # A state exists only where a request resumed, where a step ends, and where vLLM says so.
        states: dict[int, Known] = {}
        table = self._manager.coordinator.get_blocks(track.request.request_id)
        for point in [start] * (start == track.began) + [end] * (not self._drafts):
            if point and point % grid.block == 0:
                places = [(g, point // grid.groups[g].block_tokens - 1) for g in grid.states]
                states[point] = {(g, index): table[g][index] for g, index in places}
        for group, block, point in offers:
            if point % grid.block == 0:
                index = point // grid.groups[group].block_tokens - 1
                states.setdefault(point, {})[group, index] = self._manager.block_pool.blocks[block]
        return {point: known for point, known in states.items() if len(known) == len(grid.states)}

    def _keeps(self, track: Track, point: int, prompt: int) -> bool:
        grid = self._grid
        # With a draft model, vLLM stops for a state one block earlier.
        early = grid.block if grid.states and grid.lookahead else 0
        return (
            prompt - early <= point <= prompt
            or point == compat.shared_prefix_end(track.request)
            or point // grid.checkpoint > max(track.point, track.began or 0) // grid.checkpoint
        )

    def _end_spans(self, point: int) -> list[Span]:
        """What resuming at a point needs beyond the whole chunks of full attention."""
        grid = self._grid
        short = grid.spans(point, grid.full, after=point // grid.chunk * grid.chunk)
        return short + grid.spans(point, grid.local)

    def _add(
        self,
        track: Track,
        end: int,
        spans: list[Span],
        known: Known | None = None,
        is_anchor: bool = False,
    ) -> None:
        if (pieces := self._take(track, spans, known or {})) is not None:
            track.holds.append(Hold(end, pieces, is_anchor))
            self._tracks[track] = None

    def _take(self, track: Track, spans: list[Span], known: Known) -> Pieces | None:
        """Pin the blocks of all these spans, unless vLLM has freed one."""
        table = self._manager.coordinator.get_blocks(track.request.request_id)
        pieces: Pieces = {}
        for span in spans:
            size = self._grid.groups[span.group].block_tokens
            places = range(span.start // size, -(-span.stop // size))
            pieces[span] = [known.get((span.group, i)) or table[span.group][i] for i in places]
            if any(block.is_null for block in pieces[span]):
                return None
        self._pins.add(pieces)
        return pieces

    def _ripe(self, track: Track) -> Pieces | None:
        """Take out the holds that are computed. None if there are none, short of anchors."""
        known = track.request.num_tokens - self._grid.lookahead
        computed = min(track.computed, known) if track.computed > (track.began or 0) else 0
        pieces: Pieces | None = None
        for hold in [hold for hold in track.holds if hold.end <= computed]:
            track.holds.remove(hold)
            if hold.is_anchor:
                self._set_anchor(track, hold)
                continue
            pieces = pieces or {}
            self._pins.remove({span: pieces[span] for span in hold.pieces if span in pieces})
            pieces |= hold.pieces
            track.saved = max(track.saved, hold.end)
            if track.anchor and any(span.group in self._grid.local for span in hold.pieces):
                self._set_anchor(track, None)
        if not track.holds:
            self._tracks.pop(track, None)
        return pieces

    def _set_anchor(self, track: Track, anchor: Hold | None) -> None:
        if track.anchor:
            self._pins.remove(track.anchor.pieces)
            del self._anchored[track]
        track.anchor = anchor
        if anchor:
            self._anchored[track] = None

    def _hand_over(self, track: Track, pieces: Pieces | None) -> None:
        if pieces is not None:  # Even with no pieces: the save marks the request's chain as used.
            self._saver.add(track, pieces)
