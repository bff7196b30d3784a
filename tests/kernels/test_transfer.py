import mmap
from collections import deque
from random import Random

import pytest
import torch

from tests.kernels.caches import DEVICE, GPU, noise, random_cache, slots_of
from ucm.kernels import host_memory
from ucm.kernels.kernel import TorchKernel
from ucm.kernels.layout import Layout, Place
from ucm.kernels.streams import Streams
from ucm.kernels.transfer import Staged, transfers_for


class FakeStreams:
    """Stands in for CUDA's streams. Nothing runs until a wait forces it: each operation runs as
    late as CUDA would allow. The wait numbered `skip` is left out."""

    def __init__(self, skip=None, eager=None):
        self.model = deque()
        self.waits = 0
        self._skip, self._eager = skip, eager
        self._created = []

    def current(self):
        return self.model

    def create(self):
        self._created.append(deque())
        return self._created[-1]

    def allocate(self, stream, size):
        return torch.full((size,), 0xEE, dtype=torch.uint8)

    def run(self, stream, work):
        stream.append(work)
        # A missing wait can also show as one stream running ahead of the others.
        if self._eager is not None and stream is self._created[self._eager]:
            self._flush(stream)

    def record(self, stream):
        reached = []
        stream.append(lambda: reached.append(True))
        return stream, reached

    def wait(self, stream, event):
        self.waits += 1
        if self.waits != self._skip:
            stream.append(lambda: self._force(*event))

    def synchronize(self, stream):
        self.waits += 1
        if self.waits != self._skip:
            self._flush(stream)

    def _flush(self, stream):
        self._force(*self.record(stream))

    def _force(self, stream, reached):
        while not reached:
            stream.popleft()()


def transfer_is_right(streams, saving):
    """Five chunks pass through the ring while a forward pass on their blocks is still queued."""
    random = Random(0)
    cache, pool = torch.zeros(5, 4, 16, dtype=torch.uint8), torch.zeros(320, dtype=torch.uint8)
    data = noise(320, random)
    layout = Layout.dense([cache])
    chunks = [layout.by_block_table([n], Place(n * 64, 4)) for n in range(5)]
    transfers = Staged(TorchKernel(), streams, slot_bytes=64)
    if saving:
        streams.model.append(lambda: cache.copy_(data.view(5, 4, 16)))
        transfers.save(layout, chunks, pool, transfers.mark())
        cache.zero_()  # The blocks are reused as soon as the save returns.
        return torch.equal(pool, data)
    pool.copy_(data)
    streams.model.append(lambda: cache.fill_(1))  # The last pass of the blocks' former owner.
    transfers.load(layout, chunks, pool, transfers.mark())
    pool.zero_()  # The lease ends as soon as the load returns.
    while streams.model:
        streams.model.popleft()()
    return torch.equal(cache.flatten(), data)


@pytest.mark.parametrize("saving", [True, False], ids=["save", "load"])
def test_transfers_are_right_in_any_order_and_need_every_wait(saving):
    schedules = [None, 0, 1]
    assert all(transfer_is_right(FakeStreams(eager=eager), saving) for eager in schedules)
    transfer_is_right(counted := FakeStreams(), saving)
    assert counted.waits == 1 + 5 + 3 + 1  # The model, each batch, each reused slot, the end.
    for skip in range(1, counted.waits + 1):
        outcomes = [transfer_is_right(FakeStreams(skip, eager), saving) for eager in schedules]
        assert not all(outcomes), f"wait {skip} is not needed"


@pytest.mark.parametrize("saving", [True, False], ids=["save", "load"])
def test_a_transfer_that_fails_leaves_nothing_queued(saving):
    class FailingStreams(FakeStreams):
        launches = 0

        def run(self, stream, work):
            self.launches += 1
            if self.launches == 4:
                raise RuntimeError("launch failed")
            super().run(stream, work)

    streams = FailingStreams()
    with pytest.raises(RuntimeError, match="launch failed"):
        transfer_is_right(streams, saving)
    assert not any(streams._created)


def staged(slot_bytes):
    if GPU:
        return Staged(transfers_for(DEVICE).kernel, Streams(DEVICE), slot_bytes)
    return Staged(TorchKernel(), FakeStreams(), slot_bytes)


@pytest.mark.parametrize("saving", [True, False], ids=["save", "load"])
def test_a_share_crosses_whole_whatever_the_slots_and_pinned_pieces(saving, monkeypatch):
    monkeypatch.setattr(host_memory, "PIECE", 4096)
    for seed in range(40):
        random = Random(seed)
        cache = random_cache(random)
        memory = cache.memory.to(DEVICE, copy=True)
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
        transfers = staged(rows * width * random.choice([1, 2, 5, 100]))

        (transfers.save if saving else transfers.load)(layout, chunks, pool, transfers.mark())

        assert torch.equal(pool, expected), f"seed {seed}"
        assert torch.equal(memory.cpu(), cache.memory), f"seed {seed}"


def test_a_shared_pool_takes_a_round_trip_behind_a_busy_model():
    """With a GPU this runs the real streams, on a pool that is pinned in several pieces."""
    pool = torch.frombuffer(mmap.mmap(-1, host_memory.PIECE + (64 << 20)), dtype=torch.uint8)
    pool[:4] = 9
    host_memory.prefault(pool, DEVICE)
    assert pool[:5].tolist() == [9, 9, 9, 9, 0]
    assert host_memory.register(pool, DEVICE) == GPU
    cache = torch.zeros(4, 64, 16, 16384, dtype=torch.uint8, device=DEVICE)
    data = noise(cache.numel(), Random(0)).view(cache.shape).to(DEVICE)
    layout, transfers = Layout.dense(list(cache)), transfers_for(DEVICE)
    start = host_memory.PIECE - (5 << 20)
    tables = torch.arange(64).view(8, 8)
    chunks = [layout.by_block_table(t, Place(start + (n << 23), 128)) for n, t in enumerate(tables)]

    def slowly(work):
        if GPU:
            torch.cuda._sleep(200_000_000)
        work()

    slowly(lambda: cache.copy_(data))
    transfers.save(layout, chunks, pool, transfers.mark())
    slowly(cache.zero_)
    transfers.load(layout, chunks, pool, transfers.mark())

    assert torch.equal(cache, data)
    if GPU:
        host_memory.unregister(pool)
