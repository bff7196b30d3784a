"""Decides what each request saves, and holds those blocks from the step that will compute them.

A block is held as its tokens are scheduled, because by the time they are computed vLLM may have
freed it: it left a window, or its request ended. Nothing is saved before it is computed.
"""

from collections.abc import Iterable
from typing import Any

from ucm.connector import compat
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.scheduler.save.block_refs import BlockRefs
from ucm.connector.scheduler.save.manager import SaveManager
from ucm.connector.scheduler.state import Block, Hold, Pieces, RequestState

# From vLLM: a group, a block, and the token after which that block is the state.
Offer = tuple[int, int, int]
Known = dict[tuple[int, int], Block]  # By group and index, in place of the request's block table.


class SavePlanner:
    def __init__(
        self,
        layout: ChunkLayout,
        manager: Any,
        block_refs: BlockRefs,
        saver: SaveManager,
        drafts: bool,
    ) -> None:
        self._layout, self._manager, self._block_refs, self._saves = (
            layout,
            manager,
            block_refs,
            saver,
        )
        self._drafts = drafts
        self._states: dict[RequestState, None] = {}  # Those with holds that are not computed yet.
        self._with_tentative: dict[RequestState, None] = {}

    def hold(self, state: RequestState, start: int, end: int, offers: Iterable[Offer]) -> None:
        """This step computes the tokens from `start` to `end`."""
        layout, extra_keys = self._layout, state.extra_keys.result()
        keyable = state.save_limit(layout.lookahead)
        limit = keyable - layout.lookahead
        whole = min(end, limit) // layout.chunk * layout.chunk
        if whole > state.held:
            self._add(state, whole, layout.spans(whole, layout.full, after=state.held))
            state.held = whole
        prompt = layout.reach(state.request.num_prompt_tokens, keyable)
        for boundary, known in sorted(self._boundaries(state, start, end, prompt, offers).items()):
            if not state.boundary < boundary <= limit or any(
                boundary in s for s in extra_keys.unbroken
            ):
                continue
            if self._keeps(state, boundary, prompt):
                self._add(state, boundary, self._end_spans(boundary), known)
            elif boundary > prompt:
                firsts = [(group, layout.first_needed(group, boundary)) for group in layout.local]
                spans = [Span(g, first, min(first + layout.block, boundary)) for g, first in firsts]
                self._add(state, boundary, spans, known, is_tentative=True)
            state.boundary = boundary
        step = layout.block if layout.local else layout.chunk
        state.due = min(end // step * step + step, prompt if end < prompt else 1 << 40)

    def ripen(self) -> None:
        for state in list(self._states):
            self._hand_over(state, self._ripe(state))

    def finish(self, state: RequestState) -> None:
        """Save up to the request's last computed token, while it still has its blocks."""
        layout, pieces = self._layout, self._ripe(state)
        if (
            state.saving
            and state.chain
            and state.began is not None
            and state.computed > state.began
        ):
            extra_keys = state.extra_keys.result()
            keyable = min(state.request.num_tokens, state.save_limit(layout.lookahead))
            end = min(state.computed, keyable - layout.lookahead) // layout.grain * layout.grain
            spans = layout.spans(end // layout.chunk * layout.chunk, layout.full, after=state.saved)
            known: Known = {}
            if state.tentative:
                spans += self._end_spans(state.tentative.end)
                for (group, first, _), blocks in state.tentative.pieces.items():
                    index = first // layout.groups[group].block_tokens
                    known |= {(group, index + i): block for i, block in enumerate(blocks)}
            elif (
                not layout.local
                and end > state.saved
                and all(end not in s for s in extra_keys.unbroken)
            ):
                spans += self._end_spans(end)
            if last := self._take(
                state, [span for span in spans if span not in (pieces or {})], known
            ):
                pieces = (pieces or {}) | last
        self._hand_over(state, pieces)
        self.drop(state)

    def drop(self, state: RequestState) -> None:
        """Let go of all that is not computed yet: the request has ended or starts over."""
        for hold in state.holds:
            self._block_refs.remove(hold.pieces)
        state.holds.clear()
        self._states.pop(state, None)
        self._set_tentative(state, None)
        state.boundary = min(state.boundary, state.saved)
        state.held = min(state.held, state.saved // self._layout.chunk * self._layout.chunk)
        state.due = 0

    def drop_all(self) -> None:
        for state in [*self._states, *self._with_tentative]:
            self.drop(state)

    def shed(self) -> None:
        """vLLM is out of blocks: give up those that only a guess, or a preempted request, holds."""
        for state in list(self._with_tentative):
            self._set_tentative(state, None)
        for state in [state for state in self._states if not state.request.num_computed_tokens]:
            self.drop(state)

    def _boundaries(
        self, state: RequestState, start: int, end: int, prompt: int, offers: Iterable[Offer]
    ) -> dict[int, Known]:
        """The tokens at which this step lets a later request resume."""
        layout = self._layout
        if not layout.local:
            return {prompt: {}} if prompt <= end else {}
        if not layout.states:
            periodic = range(start + -start % layout.checkpoint, end + 1, layout.checkpoint)
            boundaries = [*periodic, prompt, end // layout.block * layout.block]
            return {boundary: {} for boundary in boundaries if start <= boundary <= end}
        # A state exists only where a request resumed, where a step ends, and where vLLM says so.
        states: dict[int, Known] = {}
        table = self._manager.coordinator.get_blocks(state.request.request_id)
        for boundary in [start] * (start == state.began) + [end] * (not self._drafts):
            if boundary and boundary % layout.block == 0:
                places = [(g, boundary // layout.groups[g].block_tokens - 1) for g in layout.states]
                states[boundary] = {(g, index): table[g][index] for g, index in places}
        for group, block, boundary in offers:
            if boundary % layout.block == 0:
                index = boundary // layout.groups[group].block_tokens - 1
                states.setdefault(boundary, {})[group, index] = self._manager.block_pool.blocks[
                    block
                ]
        return {
            boundary: known
            for boundary, known in states.items()
            if len(known) == len(layout.states)
        }

    def _keeps(self, state: RequestState, boundary: int, prompt: int) -> bool:
        layout = self._layout
        # With a draft model, vLLM stops for a state one block earlier.
        early = layout.block if layout.states and layout.lookahead else 0
        return (
            prompt - early <= boundary <= prompt
            or boundary == compat.shared_prefix_end(state.request)
            or boundary // layout.checkpoint
            > max(state.boundary, state.began or 0) // layout.checkpoint
        )

    def _end_spans(self, boundary: int) -> list[Span]:
        """What resuming at a point needs beyond the whole chunks of full attention."""
        layout = self._layout
        short = layout.spans(boundary, layout.full, after=boundary // layout.chunk * layout.chunk)
        return short + layout.spans(boundary, layout.local)

    def _add(
        self,
        state: RequestState,
        end: int,
        spans: list[Span],
        known: Known | None = None,
        is_tentative: bool = False,
    ) -> None:
        if (pieces := self._take(state, spans, known or {})) is not None:
            state.holds.append(Hold(end, pieces, is_tentative))
            self._states[state] = None

    def _take(self, state: RequestState, spans: list[Span], known: Known) -> Pieces | None:
        """Pin the blocks of all these spans, unless vLLM has freed one."""
        table = self._manager.coordinator.get_blocks(state.request.request_id)
        pieces: Pieces = {}
        for span in spans:
            size = self._layout.groups[span.group].block_tokens
            places = range(span.start // size, -(-span.stop // size))
            pieces[span] = [known.get((span.group, i)) or table[span.group][i] for i in places]
            if any(block.is_null for block in pieces[span]):
                return None
        self._block_refs.add(pieces)
        return pieces

    def _ripe(self, state: RequestState) -> Pieces | None:
        """Take out the holds that are computed. None if there are none, short of anchors."""
        known = state.request.num_tokens - self._layout.lookahead
        computed = min(state.computed, known) if state.computed > (state.began or 0) else 0
        pieces: Pieces | None = None
        for hold in [hold for hold in state.holds if hold.end <= computed]:
            state.holds.remove(hold)
            if hold.is_tentative:
                self._set_tentative(state, hold)
                continue
            pieces = pieces or {}
            self._block_refs.remove({span: pieces[span] for span in hold.pieces if span in pieces})
            pieces |= hold.pieces
            state.saved = max(state.saved, hold.end)
            if state.tentative and any(span.group in self._layout.local for span in hold.pieces):
                self._set_tentative(state, None)
        if not state.holds:
            self._states.pop(state, None)
        return pieces

    def _set_tentative(self, state: RequestState, tentative: Hold | None) -> None:
        if state.tentative:
            self._block_refs.remove(state.tentative.pieces)
            del self._with_tentative[state]
        state.tentative = tentative
        if tentative:
            self._with_tentative[state] = None

    def _hand_over(self, state: RequestState, pieces: Pieces | None) -> None:
        if pieces is not None:  # Even with no pieces: the save marks the request's chain as used.
            self._saves.add(state, pieces)
