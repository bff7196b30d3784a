"""Describes an ended request for the store's estimates of other sizes."""

from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.state import RequestState
from ucm.store.messages import Demand
from ucm.store.protocol import MAX_KEYS


def describe_demand(state: RequestState, layout: ChunkLayout) -> Demand | None:
    """Of its whole chunks of full attention, as far as it has saved them."""
    if not (state.asked and (asked := state.asked.tokens) and (groups := len(layout.full))):
        return None
    first = asked.start // layout.chunk
    keys = state.saves.keys[first * groups : (asked.stop + 1) // layout.chunk * groups][:MAX_KEYS]
    covered = min((first + len(keys) // groups) * layout.chunk, asked.stop) - asked.start
    return Demand(keys, max(covered, 0), len(asked))
