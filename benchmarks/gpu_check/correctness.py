"""Checks every byte of transfers that race with a slow model. Each check raises if one is wrong."""

from collections.abc import Callable

import torch

from benchmarks.gpu_check.rig import Rig
from ucm.bench.kernels import Workload, upload
from ucm.kernels.kernel import TorchKernel
from ucm.kernels.layout import OFFSET, CacheSlice, Table
from ucm.kernels.transfer import Transfers

Move = Callable[[], object]

_DELAY_CYCLES = 100_000_000  # This is about 50 ms, which is longer than a transfer takes.


def check_round_trip(rig: Rig, workload: Workload, save: Move, load: Move) -> None:
    """Save and load behind a slow model. A transfer that does not wait for it gets wrong bytes."""
    cache = workload.cache
    pool = workload.pool
    data = torch.randint_like(cache, 256)
    cache.copy_(data)
    expected = torch.empty_like(pool, device=rig.device)
    TorchKernel().gather(workload.layout, workload.runs, expected)
    unused = torch.ones(cache.shape[1], dtype=torch.bool, device=rig.device)
    unused[torch.from_numpy(workload.blocks)] = False
    cache.zero_()
    pool.zero_()

    _delay_model(rig)
    cache.copy_(data)
    save()
    _expect(upload(pool, rig.device), expected, "the pool after a save")

    _delay_model(rig)
    cache.zero_()
    load()
    data[:, unused] = 0
    _expect(cache, data, "the cache after a load")


def check_loads_before_a_graph(rig: Rig, workload: Workload, transfers: Transfers) -> None:
    """Check that a replayed CUDA graph sees the bytes of a synchronous load.

    Two steps each load half of the chunks and replay a graph, which reads the cache and then wipes
    it. Both steps are queued before either has run.
    """
    cache = workload.cache
    layout = workload.layout
    pool = workload.pool
    runs = workload.runs
    pool.view(torch.int64).random_()
    early = runs[:, OFFSET] < runs[len(runs) // 2, OFFSET]
    halves: list[Table] = [runs[early], runs[~early]]
    read = torch.empty_like(cache)

    def forward() -> None:
        read.copy_(cache)
        cache.zero_()

    replay = _captured(forward) if rig.is_card else forward
    seen = [torch.empty_like(cache) for _ in halves]
    ends = []
    _delay_model(rig)
    replay()
    for half, copy in zip(halves, seen, strict=True):
        ends.append(transfers.load_for_model([CacheSlice(layout, half)], pool))
        replay()
        copy.copy_(read)
        _delay_model(rig)
    for end in ends:
        end.result()

    source = upload(pool, rig.device)
    for half, copy in zip(halves, seen, strict=True):
        cache.zero_()
        TorchKernel().scatter(layout, half, source)
        _expect(copy, cache, "what the graph read")


def _captured(forward: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        forward()
    return graph.replay


def _delay_model(rig: Rig) -> None:
    if rig.is_card:
        torch.cuda._sleep(_DELAY_CYCLES)  # type: ignore[no-untyped-call]


def _expect(found: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    if not torch.equal(found, expected):
        raise AssertionError(f"wrong bytes in {what}")
