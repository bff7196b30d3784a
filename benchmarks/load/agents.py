"""A trace of coding agents, scaled down so that a small engine can serve it in minutes.

Every prompt shrinks by one factor, and keeps the prefixes that it shares. The requests keep their
order and the proportions of their gaps. Their replies are all as short as the other traffic's.
"""

from itertools import islice
from pathlib import Path

from benchmarks.load.traffic import PIECE_TOKENS, REPLY_TOKENS, Request, request_at
from ucm.bench.results import BenchmarkError
from ucm.simulation.requests import TraceError
from ucm.simulation.trace import read

WARM_UP_REQUESTS = 900  # The caches are filled with what the trace's first requests leave behind.


class AgentTraffic:
    """`path` is anything that `ucm simulate` reads. The longest prompt gets about `tokens`."""

    def __init__(self, path: Path, tokens: int) -> None:
        try:
            requests = read(path).requests
        except (OSError, TraceError) as error:
            raise BenchmarkError(str(error)) from None
        most_blocks = max(len(request.blocks) for request in requests)
        step = max(-(-most_blocks * PIECE_TOKENS // tokens), 1)  # So many blocks make one piece.
        names: dict[int, int] = {}
        timed: list[tuple[float, list[int]]] = []
        for number, request in enumerate(requests):
            keys = request.blocks[step - 1 :: step]
            if keys:
                pieces = [names.setdefault(key, len(names)) for key in keys]
                timed.append((number if request.time is None else request.time, pieces))
        warm_up = min(WARM_UP_REQUESTS, len(timed) // 4)
        self._first = [pieces for _, pieces in timed[:warm_up]]
        self._rest = iter(timed[warm_up:])
        self.working_set = PIECE_TOKENS * len({name for pieces in self._first for name in pieces})
        self.longest = tokens + PIECE_TOKENS + REPLY_TOKENS

    def warm_up(self) -> list[Request]:
        """Those of the first prompts that no later one of them goes on from."""
        continued = {name for pieces in self._first for name in pieces[:-1]}
        latest = {pieces[-1]: pieces for pieces in self._first if pieces[-1] not in continued}
        return [request_at(0.0, pieces, reply=1) for pieces in latest.values()]

    def take(self, requests: int, rate: float) -> list[Request]:
        """The next requests, with their times compressed so that `rate` come in a second."""
        timed = list(islice(self._rest, requests))
        if len(timed) < requests:
            raise BenchmarkError("the trace has too few requests: lower --requests")
        start = timed[0][0]
        scale = requests / rate / max(timed[-1][0] - start, 1e-9)
        return [request_at((time - start) * scale, pieces, REPLY_TOKENS) for time, pieces in timed]
