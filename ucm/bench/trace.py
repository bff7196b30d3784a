"""`ucm simulate`: replays a trace of requests, to show the hit rate by capacity."""

import heapq
import json
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ucm.bench.results import BenchmarkError, say
from ucm.store.eviction.policy import Policy

BLOCK_TOKENS = 512  # In Mooncake's format.
MAX_LINE = 1 << 20
MAX_BLOCKS = 50_000_000  # In all requests.


class Request(NamedTuple):
    blocks: list[int]  # The whole ones.
    tokens: int
    reply: int


class Row(NamedTuple):
    blocks: int
    policy: str
    hit_rate: float  # Of all prompt tokens.


def read(path: Path) -> list[Request]:
    with path.open("rb") as file:
        wide = file.read(2) in (b"\xff\xfe", b"\xfe\xff")
    requests, total = [], 0
    with path.open(encoding="utf-16" if wide else "utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(iter(lambda: lines.readline(MAX_LINE), ""), 1):
            try:
                if len(line) >= MAX_LINE:
                    raise ValueError(f"it is longer than {MAX_LINE} characters")
                if line.strip():
                    requests.append(_parse(json.loads(line)))
                    total += len(requests[-1].blocks)
                if total > MAX_BLOCKS:
                    raise ValueError(f"a trace may have {MAX_BLOCKS:,} blocks")
            except (ValueError, RecursionError) as error:
                is_json = not isinstance(error, json.JSONDecodeError)
                cause = error if is_json else "each line must be one request, as a JSON object"
                raise BenchmarkError(f"{path}, line {number}: {cause}") from None
    if not any(request.tokens for request in requests):
        raise BenchmarkError(f"{path} holds no request with a prompt")
    return requests


def _parse(fields: Any) -> Request:
    if not isinstance(fields, dict):
        raise ValueError("each line must be one request, as a JSON object")
    ids = fields.get("hash_ids")
    if not isinstance(ids, list):
        raise ValueError("hash_ids must be a list")
    tokens = _whole("input_length", fields.get("input_length"))
    whole = [_whole("each of hash_ids", each) for each in ids[: tokens // BLOCK_TOKENS]]
    if len(whole) < tokens // BLOCK_TOKENS or len(ids) > -(-tokens // BLOCK_TOKENS) + 1:
        raise ValueError(f"hash_ids must have one id for each {BLOCK_TOKENS} of input_length")
    return Request(whole, tokens, _whole("output_length", fields.get("output_length") or 0))


def _whole(name: str, value: Any) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not (text := str(value).strip()).removeprefix("-" if "hash" in name else "").isdecimal():
        raise ValueError(f"{name} must be a whole number, not {value!r:.40}")
    return int(text)


def simulate(requests: Sequence[Request], capacities: Sequence[int]) -> list[Row]:
    rows, tokens = [], sum(request.tokens for request in requests)
    for capacity in capacities:
        say(f"{capacity:,} blocks")
        for name, replay in POLICIES.items():
            rows.append(
                Row(capacity, name, sum(replay(requests, capacity)) * BLOCK_TOKENS / tokens)
            )
    return rows


def _hit(request: Request, kept: Any) -> int:
    return next((n for n, key in enumerate(request.blocks) if key not in kept), len(request.blocks))


def _ucm(requests: Sequence[Request], capacity: int) -> Iterator[int]:
    policy: Policy[int] = Policy()
    kept: set[int | None] = set()
    for request in requests:
        yield _hit(request, kept)
        kept.update(request.blocks)
        policy.use(list(dict.fromkeys(request.blocks)), request.reply, min(len(kept), capacity))
        while len(kept) > capacity:
            kept.discard(policy.evict())


def _lru(requests: Sequence[Request], capacity: int) -> Iterator[int]:
    """It too evicts a chain from its end."""
    kept: OrderedDict[int, None] = OrderedDict()
    for request in requests:
        yield _hit(request, kept)
        for key in reversed(request.blocks):
            kept[key] = None
            kept.move_to_end(key)
        while len(kept) > capacity:
            kept.popitem(last=False)


def _belady(requests: Sequence[Request], capacity: int) -> Iterator[int]:
    """It knows the future, and evicts what is needed last."""
    soonest: dict[int, int] = {}
    next_uses = []
    for number in reversed(range(len(requests))):
        next_uses.append([soonest.get(key, len(requests)) for key in requests[number].blocks])
        soonest.update(dict.fromkeys(requests[number].blocks, number))
    kept: dict[int, int] = {}
    heap: list[tuple[int, int, int]] = []
    for request in requests:
        yield _hit(request, kept)
        for depth, (key, use) in enumerate(zip(request.blocks, next_uses.pop(), strict=True)):
            kept[key] = use
            heapq.heappush(heap, (-use, -depth, key))
        while len(kept) > capacity:
            use, _, key = heapq.heappop(heap)
            if kept.get(key) == -use:
                del kept[key]


POLICIES: dict[str, Callable[[Sequence[Request], int], Iterator[int]]] = {
    "ucm": _ucm,
    "lru": _lru,
    "belady": _belady,
}


def table(rows: Sequence[Row]) -> str:
    lines = [f"{'blocks':>12}{'tokens':>16}" + "".join(f"{name:>9}" for name in POLICIES)]
    for at in range(0, len(rows), len(POLICIES)):
        rates = "".join(f"{row.hit_rate:9.3f}" for row in rows[at : at + len(POLICIES)])
        lines.append(f"{rows[at].blocks:12,}{rows[at].blocks * BLOCK_TOKENS:16,}{rates}")
    return "\n".join(lines)


def write_plot(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name in POLICIES:
        own = [row for row in rows if row.policy == name]
        axes.plot([row.blocks for row in own], [row.hit_rate for row in own], "o-", label=name)
    axes.set(xscale="log", xlabel=f"Capacity, in blocks of {BLOCK_TOKENS} tokens")
    axes.set(ylabel="Prompt tokens that hit", ylim=(0, None))
    axes.legend()
    figure.savefig(path)
