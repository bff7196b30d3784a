"""Tells the store what each request asked for, so that it can estimate hit rates at other sizes."""

from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import RequestState
from ucm.connector.scheduler.store_link import StoreLink
from ucm.store.messages import Demand
from ucm.store.protocol import MAX_KEYS


class DemandReporter(Observer):
    """Reports a request's whole chunks of full attention, so the model must have such a group."""

    def __init__(self, layout: ChunkLayout, link: StoreLink) -> None:
        self._layout = layout
        self._link = link

    def finished(self, state: RequestState, failed: bool) -> None:
        connection = self._link.ready
        if failed or not connection or not state.asked or not state.asked.tokens:
            return
        asked = state.asked.tokens
        chunk = self._layout.chunk
        groups = len(self._layout.full)
        first = asked.start // chunk
        last = (asked.stop + 1) // chunk  # vLLM never asks for the prompt's last token.
        # The request has keys only as far as it has saved, and one for each group.
        keys = state.saves.keys[first * groups : last * groups][:MAX_KEYS]
        covered = min((first + len(keys) // groups) * chunk, asked.stop) - asked.start
        connection.ask(Demand(keys, max(covered, 0), len(asked)))
