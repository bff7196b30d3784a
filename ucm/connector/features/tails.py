"""Describes each ended request as a turn of a chat, so that the store can delete older tails.

A *tail* is the short chunk that ends a prompt or a reply. Once a later turn has gone past it, the
chat no longer needs it.
"""

from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.scheduler.load.lookup import MIN_GAIN
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import RequestState
from ucm.store.calls import Caller
from ucm.store.messages import Turn
from ucm.store.protocol import MAX_ENDS, End

LOOK_BACK = 256  # The last turn may have ended up to this many tokens before a request resumed.


class TurnReporter(Observer):
    """Sends the store a `Turn` for each request whose saves have ended."""

    def __init__(self, layout: ChunkLayout) -> None:
        self._layout = layout

    @staticmethod
    def suits(layout: ChunkLayout) -> bool:
        """Whether the model has tails that can be deleted.

        With windows or states they cannot: a branch of a chat that lacks its tail would fall back
        to a checkpoint, and not just to the last whole chunk.
        """
        return not layout.windows_and_states and layout.alignment != layout.chunk

    def retired(self, state: RequestState, connection: Caller | None) -> None:
        layout = self._layout
        chain = state.chain
        saves = state.saves
        if not (connection and chain):
            return

        def key_at(stop: int) -> bytes:
            start = (stop - 1) // layout.chunk * layout.chunk
            return chain.key(Span(layout.full[0], start, stop))

        ends = [End(key_at(stop), keys) for stop, keys in saves.tails.items()]
        whole = len(saves.keys) // len(layout.full) * layout.chunk
        if whole > max(saves.tails, default=0):
            ends.append(End(key_at(whole), []))
        keyable = min(state.request.num_prompt_tokens, state.save_limit(layout.lookahead))
        prompt = keyable - layout.lookahead
        if not ends or prompt <= 0:
            return
        # The last turn ended near the token where this request resumed. It may lie a little later,
        # since vLLM's own hit ends with a block, and nothing is looked up for a few tokens more.
        step = layout.alignment
        resumed = (saves.first_run_start or 0) // step * step
        first = max(resumed - LOOK_BACK // step * step, step)
        last = min(resumed + max(layout.block, MIN_GAIN), prompt)
        stops = range(first, last + 1, step)
        chain.prepare(stops)
        connection.ask(Turn(key_at(prompt), list(map(key_at, stops)), ends[-MAX_ENDS:]))
