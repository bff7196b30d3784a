"""Decides what each request saves, and holds those blocks from the step that will compute them.

A block is held as its tokens are scheduled, because by the time they are computed vLLM may have
freed it: it left a window, or its request ended. Nothing is saved before it is computed.

A *boundary* is a token at which a later request can resume. Beyond the whole chunks of full
attention, it needs the tail, the last window or the recurrent state that ends there.

A *tail* is the last, partial chunk before a boundary.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ucm.connector import compat
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.scheduler.observer import Observer, Observers
from ucm.connector.scheduler.save.block_refs import BlockRefs, Pieces
from ucm.connector.scheduler.save.manager import SaveManager
from ucm.connector.scheduler.state import RequestState, Running

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.kv_cache_utils import KVCacheBlock

# vLLM's notice that a block holds a recurrent state: the group, the block's id, and the boundary.
Offer = tuple[int, int, int]
# Blocks that the request's block table no longer names, by group and index in that table.
Known = dict[tuple[int, int], "KVCacheBlock"]


@dataclass(eq=False)
class Hold:
    """Blocks that are kept until the tokens before `end` have been computed and accepted."""

    end: int
    pieces: Pieces
    # A tentative boundary is the request's latest block end. It is saved only if the request
    # finishes there, and holds just the blocks that vLLM is about to free.
    is_tentative: bool = False


class SavePlanner:
    """Holds blocks until they are computed, and then hands them to the `SaveManager`."""

    def __init__(
        self,
        layout: ChunkLayout,
        manager: "KVCacheManager",
        block_refs: BlockRefs,
        saves: SaveManager,
        observers: Observers,
        has_drafts: bool,
    ) -> None:
        """With `has_drafts`, a step may end in speculative tokens that are then rejected."""
        self._layout = layout
        self._manager = manager
        self._block_refs = block_refs
        self._saves = saves
        self._observers = observers
        self._has_drafts = has_drafts
        self._holds: dict[RequestState, list[Hold]] = {}  # These holds are not computed yet.
        self._tentative: dict[RequestState, Hold] = {}  # Each request's latest computed one.

    @property
    def has_holds(self) -> bool:
        return bool(self._holds)

    def hold(
        self, state: RequestState, began: int, start: int, end: int, offers: Iterable[Offer]
    ) -> None:
        """Hold what is worth saving of the tokens from `start` to `end`, which this step computes.

        The request had `began` tokens when it first ran or last resumed.
        """
        layout = self._layout
        saves = state.saves
        unbroken = state.extra_keys.result().unbroken  # No boundary may lie within these tokens.
        keyable = state.save_limit(layout.lookahead)
        limit = keyable - layout.lookahead
        whole = min(end, limit) // layout.chunk * layout.chunk
        if whole > saves.held:
            self._add(state, whole, layout.spans(whole, layout.full, after=saves.held))
        prompt = layout.reach(state.request.num_prompt_tokens, keyable)  # Its last boundary.
        last = saves.boundary
        boundaries = self._boundaries(state, began, start, end, prompt, offers)
        for boundary, known in sorted(boundaries.items()):
            if not last < boundary <= limit or any(boundary in span for span in unbroken):
                continue
            if self._keeps(state, boundary, prompt, max(last, began)):
                self._add(state, boundary, self._end_spans(boundary), known)
            elif boundary > prompt:
                self._add(state, boundary, self._oldest_blocks(boundary), known, is_tentative=True)
            last = boundary
        stride = layout.block if layout.windows_and_states else layout.chunk
        due = end // stride * stride + stride
        if end < prompt:
            due = min(due, prompt)
        saves.note_held(max(whole, saves.held), last, due)

    def state_boundary(self, state: RequestState) -> int:
        """Return the prompt's last boundary, or 0 if vLLM keeps a state there anyway."""
        layout = self._layout
        tokens = state.request.num_prompt_tokens
        boundary = layout.reach(tokens, state.save_limit(layout.lookahead))
        if not layout.lookahead and tokens - boundary < self._manager.block_pool.hash_block_size:
            return 0
        unbroken = state.extra_keys.result().unbroken
        return 0 if any(boundary in span for span in unbroken) else boundary

    def save_computed(self) -> None:
        """Save the held blocks that are now computed. Call this after each step's output."""
        for state in list(self._holds):
            self._hand_over(state, self._take_computed(state))

    def finish(self, state: RequestState) -> None:
        """Save up to the request's last computed token, while it still has its blocks."""
        pieces = self._take_computed(state)
        if state.saves.enabled and state.chain and _has_computed(state):
            spans, known = self._last_spans(state)
            unheld = [span for span in spans if span not in (pieces or {})]
            last = self._take(state, unheld, known)
            if last:
                pieces = (pieces or {}) | last
        self._hand_over(state, pieces)

    def drop(self, state: RequestState) -> None:
        """Let go of all that is not computed yet: the request has ended, or starts over."""
        for hold in self._holds.pop(state, ()):
            self._block_refs.remove(hold.pieces)
        self._drop_tentative(state)
        state.saves.rewind(self._layout.chunk)

    def drop_all(self) -> None:
        for state in [*self._holds, *self._tentative]:
            self.drop(state)

    def shed(self) -> None:
        """Give vLLM, which is out of blocks, those of tentative holds and of preempted requests."""
        for state in list(self._tentative):
            self._drop_tentative(state)
        for state in [state for state in self._holds if not state.request.num_computed_tokens]:
            self.drop(state)

    def _boundaries(
        self,
        state: RequestState,
        began: int,
        start: int,
        end: int,
        prompt: int,
        offers: Iterable[Offer],
    ) -> dict[int, Known]:
        """Return the boundaries that this step makes possible, each with its states' blocks."""
        layout = self._layout
        if not layout.windows_and_states:
            return {prompt: {}} if prompt <= end else {}
        if not layout.states:
            checkpoints = range(start + -start % layout.checkpoint, end + 1, layout.checkpoint)
            latest = end // layout.block * layout.block
            candidates = [*checkpoints, self._shared_prefix_end(state), prompt, latest]
            return {boundary: {} for boundary in candidates if start <= boundary <= end}
        # A state exists only where a request resumed, where a step ends, and where vLLM says so.
        found: dict[int, Known] = {}
        table = self._manager.coordinator.get_blocks(state.request.request_id)
        candidates = []
        if start == began:
            candidates.append(start)
        if not self._has_drafts:  # With drafts, the state at a step's end may hold rejected tokens.
            candidates.append(end)
        for boundary in candidates:
            if boundary and boundary % layout.block == 0:
                places = [(g, boundary // layout.groups[g].block_tokens - 1) for g in layout.states]
                found[boundary] = {(g, index): table[g][index] for g, index in places}
        for group, block_id, boundary in offers:
            if boundary % layout.block == 0:
                place = (group, boundary // layout.groups[group].block_tokens - 1)
                found.setdefault(boundary, {})[place] = self._manager.block_pool.blocks[block_id]
        return {at: known for at, known in found.items() if len(known) == len(layout.states)}

    def _keeps(self, state: RequestState, boundary: int, prompt: int, previous: int) -> bool:
        """Whether a boundary is saved in any case, and not only if the request ends there.

        That is so at the end of the `prompt`, at the end of a shared prefix, and at the first
        boundary of each checkpoint interval after that of the `previous` boundary.
        """
        layout = self._layout
        # With a draft model, vLLM stops for a state one block earlier.
        early = layout.block if layout.states and layout.lookahead else 0
        return (
            prompt - early <= boundary <= prompt
            or boundary == self._shared_prefix_end(state)
            or boundary // layout.checkpoint > previous // layout.checkpoint
        )

    def _shared_prefix_end(self, state: RequestState) -> int:
        return compat.shared_prefix_end(state.request) // self._layout.block * self._layout.block

    def _last_spans(self, state: RequestState) -> tuple[list[Span], Known]:
        """Return the unsaved chunks up to the last boundary of a request that has ended."""
        layout = self._layout
        saved = state.saves.saved
        unbroken = state.extra_keys.result().unbroken
        keyable = min(state.request.num_tokens, state.save_limit(layout.lookahead))
        final = min(state.num_final_tokens, keyable - layout.lookahead)
        end = final // layout.alignment * layout.alignment
        spans = layout.spans(end // layout.chunk * layout.chunk, layout.full, after=saved)
        known: Known = {}
        tentative = self._tentative.get(state)
        if tentative:
            spans += self._end_spans(tentative.end)
            for (group, first, _), blocks in tentative.pieces.items():
                index = first // layout.groups[group].block_tokens
                known |= {(group, index + n): block for n, block in enumerate(blocks)}
        elif (
            not layout.windows_and_states
            and end > saved
            and all(end not in span for span in unbroken)
        ):
            spans += self._end_spans(end)
        return spans, known

    def _end_spans(self, boundary: int) -> list[Span]:
        """Return what resuming at a boundary needs beyond the whole chunks of full attention."""
        layout = self._layout
        tail = layout.spans(boundary, layout.full, after=boundary // layout.chunk * layout.chunk)
        return tail + layout.spans(boundary, layout.windows_and_states)

    def _oldest_blocks(self, boundary: int) -> list[Span]:
        """Return the first block of each window or state at a boundary, which vLLM frees next."""
        layout = self._layout
        spans = []
        for group in layout.windows_and_states:
            first = layout.first_needed(group, boundary)
            spans.append(Span(group, first, min(first + layout.block, boundary)))
        return spans

    def _add(
        self,
        state: RequestState,
        end: int,
        spans: list[Span],
        known: Known | None = None,
        is_tentative: bool = False,
    ) -> None:
        pieces = self._take(state, spans, known or {})
        if pieces is not None:
            self._holds.setdefault(state, []).append(Hold(end, pieces, is_tentative))

    def _take(self, state: RequestState, spans: list[Span], known: Known) -> Pieces | None:
        """Take a reference on the blocks of all these spans. Return None if vLLM has freed one.

        A drafter's window is the exception: vLLM keeps only its end, and any chunk of that may
        serve a hit.
        """
        table = self._manager.coordinator.get_blocks(state.request.request_id)
        pieces: Pieces = {}
        for span in spans:
            size = self._layout.groups[span.group].block_tokens
            places = range(span.start // size, -(-span.stop // size))
            blocks = [known.get((span.group, i)) or table[span.group][i] for i in places]
            if not any(block.is_null for block in blocks):
                pieces[span] = blocks
            elif span.group not in self._layout.drafts:
                return None
        self._block_refs.add(pieces)
        return pieces

    def _take_computed(self, state: RequestState) -> Pieces | None:
        """Take out the holds that are computed. None if there are none, or only tentative ones."""
        keyed = state.request.num_tokens - self._layout.lookahead
        final = min(state.num_final_tokens, keyed) if _has_computed(state) else 0
        holds = self._holds.get(state, [])
        pieces: Pieces | None = None
        for hold in [hold for hold in holds if hold.end <= final]:
            holds.remove(hold)
            if hold.is_tentative:
                self._drop_tentative(state)
                self._tentative[state] = hold
                continue
            if pieces:  # A chunk that two holds name needs one reference.
                self._block_refs.remove({s: pieces[s] for s in hold.pieces if s in pieces})
            pieces = (pieces or {}) | hold.pieces
            state.saves.note_saved(hold.end)
            # A later window or state is being saved, so the tentative one is of no more use.
            if state in self._tentative and any(
                span.group in self._layout.windows_and_states for span in hold.pieces
            ):
                self._drop_tentative(state)
        if not holds:
            self._holds.pop(state, None)
        return pieces

    def _drop_tentative(self, state: RequestState) -> None:
        hold = self._tentative.pop(state, None)
        if hold:
            self._block_refs.remove(hold.pieces)

    def _hand_over(self, state: RequestState, pieces: Pieces | None) -> None:
        if pieces:
            self._observers.notify(Observer.computed, state, pieces)
        if pieces is not None:  # Even a save of no chunks marks the request's chain as used.
            self._saves.add(state, pieces)


def _has_computed(state: RequestState) -> bool:
    """Whether a step of the request has come back since it began or resumed.

    Until then its blocks may be unfilled, because a synchronous load into them can still fail.
    """
    return isinstance(state.phase, Running) and state.num_final_tokens > state.phase.began
