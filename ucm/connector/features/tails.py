"""Describes an ended request as a turn of a chat, so that the store can delete older tails."""

from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.scheduler.load.lookup import MIN_GAIN
from ucm.connector.scheduler.state import RequestState
from ucm.store.messages import Turn
from ucm.store.protocol import MAX_ENDS, End

LOOK_BACK = 256  # Tokens before the point where a request resumed, in which the last turn may end.


def describe_turn(state: RequestState, layout: ChunkLayout) -> Turn | None:
    """None with windows or states: there, a branch that lacks its tail falls back to a checkpoint,
    and not just to the last whole chunk."""
    chain, saves, chunk, alignment = state.chain, state.saves, layout.chunk, layout.alignment
    if layout.windows_and_states or alignment == chunk or not chain:
        return None

    def key_at(stop: int) -> bytes:
        return chain.key(Span(layout.full[0], (stop - 1) // chunk * chunk, stop))

    ends = [End(key_at(stop), keys) for stop, keys in saves.tails.items()]
    if (whole := len(saves.keys) // len(layout.full) * chunk) > max(saves.tails, default=0):
        ends.append(End(key_at(whole), []))
    keyable = min(state.request.num_prompt_tokens, state.save_limit(layout.lookahead))
    if not ends or (prompt := keyable - layout.lookahead) <= 0:
        return None
    # vLLM's own hit ends with a block, and nothing was looked up for a few tokens more.
    resumed = (saves.resumed or 0) // alignment * alignment
    last = min(resumed + max(layout.block, MIN_GAIN), prompt)
    stops = range(max(resumed - LOOK_BACK // alignment * alignment, alignment), last + 1, alignment)
    chain.prepare(stops)
    return Turn(key_at(prompt), list(map(key_at, stops)), ends[-MAX_ENDS:])
