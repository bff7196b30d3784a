"""Tells why a request has left out saves that a repeat of its prompt would need."""

from ucm.connector import compat
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.state import RequestState
from ucm.metrics import UnsavedReason


def why_prompt_is_unsaved(
    state: RequestState, layout: ChunkLayout, failed: bool
) -> UnsavedReason | None:
    """Judge a request that has just ended. Its queued saves may still be dropped after this."""
    request = state.request
    if not (state.asked and state.saves.enabled):
        return None
    if failed or (compat.was_aborted(request) and not request.num_output_tokens):
        return UnsavedReason.ABORTED
    if not state.chain:  # UCM was not ready at any time while the request ran.
        return UnsavedReason.UNAVAILABLE
    prompt_end = layout.reach(request.num_prompt_tokens, state.save_limit(layout.lookahead))
    if layout.full and state.saves.saved < prompt_end // layout.chunk * layout.chunk:
        return UnsavedReason.UNAVAILABLE
    return None
