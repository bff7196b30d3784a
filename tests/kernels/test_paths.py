"""Each path alone: its bytes, its order, its failures and its clock."""

from random import Random

import numpy as np
import pytest
import torch

from benchmarks.gpu_check.block_dma import BlockDma, has_adjacent_rows
from tests.kernels.caches import noise, random_cache, slots_of
from tests.kernels.fakes import FakeStreams
from ucm.kernels import host_memory
from ucm.kernels.kernel import NativeKernel
from ucm.kernels.layout import Layout, Place
from ucm.kernels.paths.host_kernel import HostKernel
from ucm.kernels.paths.path import Transfer
from ucm.kernels.paths.staged import Staged

PATHS = {
    "staged": lambda streams, slot: Staged(NativeKernel(), streams, slot),
    "batched": lambda streams, slot: Staged(NativeKernel(), streams, slot, batched=True),
    "host kernel": lambda streams, slot: HostKernel(NativeKernel(), streams),
    "block DMA": lambda streams, slot: BlockDma(streams),
}
every_path = pytest.mark.parametrize("name", PATHS)
both_ways = pytest.mark.parametrize("saving", [True, False], ids=["save", "load"])


def transfer_is_right(name, streams, saving):
    """Five chunks cross while a forward pass on their blocks is still queued."""
    cache, pool = torch.zeros(5, 4, 16, dtype=torch.uint8), torch.zeros(320, dtype=torch.uint8)
    data, layout = noise(320, Random(0)), Layout.dense([cache])
    runs = np.concatenate([layout.by_block_table([n], Place(n * 64, 4)) for n in range(5)])
    if saving:
        streams.model.append(lambda: cache.copy_(data.view(5, 4, 16)))
    else:
        pool.copy_(data)
        streams.model.append(lambda: cache.fill_(1))  # The last pass of the blocks' former owner.
    after = streams.record(streams.model)
    PATHS[name](streams, 64).run(Transfer(layout, runs, pool, after, saving))
    if saving:
        cache.zero_()  # The blocks are reused as soon as the save returns.
        return torch.equal(pool, data)
    pool.zero_()  # The lease ends as soon as the load returns.
    streams.flush(streams.model)
    return torch.equal(cache.flatten(), data)


@every_path
@both_ways
def test_transfers_are_right_in_any_order_and_need_every_wait(name, saving):
    schedules = [None, 1, 2]
    assert all(transfer_is_right(name, FakeStreams(eager=eager), saving) for eager in schedules)
    transfer_is_right(name, counted := FakeStreams(), saving)
    assert counted.counts["host waits"] == 1  # So all is queued before Python first waits.
    for skip in range(1, counted.counts["waits"] + 1):
        outcomes = [transfer_is_right(name, FakeStreams(skip, e), saving) for e in schedules]
        assert not all(outcomes), f"wait {skip} is not needed"


@every_path
@both_ways
def test_a_transfer_that_fails_leaves_nothing_queued(name, saving):
    transfer_is_right(name, counted := FakeStreams(), saving)
    for call in range(1, counted.counts["calls"] + 1):
        streams = FakeStreams(fail=call)
        with pytest.raises(RuntimeError, match="refused"):
            transfer_is_right(name, streams, saving)
        assert not any(streams.all[1:])


@every_path
@both_ways
def test_the_seconds_leave_out_the_wait_for_the_model(name, saving):
    layout = Layout.dense([torch.zeros(5, 4, 16, dtype=torch.uint8)])
    runs = np.concatenate([layout.by_block_table([n], Place(n * 64, 4)) for n in range(5)])
    pool = torch.zeros(320, dtype=torch.uint8)
    for model_seconds in (0, 100):
        streams = FakeStreams()
        streams.model.clock = model_seconds
        after = streams.record(streams.model)
        seconds = PATHS[name](streams, 64).run(Transfer(layout, runs, pool, after, saving))
        # One operation; or five copies and five launches, which overlap but for one or two.
        assert seconds in ((6, 7) if name in ("staged", "batched") else (1,))


@every_path
@both_ways
def test_a_share_crosses_whole_whatever_the_slots_and_pieces(name, saving, monkeypatch):
    monkeypatch.setattr(host_memory, "PIECE", 4096)
    for seed in range(40):
        random = Random(seed)
        cache = random_cache(random)
        while name == "block DMA" and not has_adjacent_rows(cache.layout(cache.memory)):
            cache = random_cache(random)
        memory = cache.memory.clone()
        layout, width = cache.layout(memory), cache.shape[-1]
        rows = layout.block_rows
        expected = noise(layout.blocks * (rows * cache.row_bytes + 16), random)
        pool, chunks = expected.clone(), []
        for n, block in enumerate(random.sample(range(layout.blocks), layout.blocks)):
            chunk_rows = random.randint(1, rows)
            skipped = 0 if saving else random.randrange(chunk_rows)
            place = Place(n * (rows * cache.row_bytes + 16), chunk_rows, skipped)
            chunks.append(layout.by_block_table([block], place, chunk_rows - skipped))
            slots = slots_of([block], rows, chunk_rows - skipped)
            for in_cache, in_pool in cache.pairs(cache.memory, expected, slots, place):
                in_pool.copy_(in_cache) if saving else in_cache.copy_(in_pool)
        streams = FakeStreams()
        path = PATHS[name](streams, random.choice([1, rows, 2 * rows, 100 * rows]) * width)

        after = streams.record(streams.model)
        path.run(Transfer(layout, np.concatenate(chunks), pool, after, saving))

        assert torch.equal(pool, expected), f"seed {seed}"
        assert torch.equal(memory, cache.memory), f"seed {seed}"
