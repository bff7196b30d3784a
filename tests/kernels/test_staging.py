"""The torch path on fake streams: its bytes, its order and its failures."""

from functools import partial
from random import Random

import pytest
import torch

from tests.kernels.caches import RandomTransfer, chunks, small_cache
from tests.kernels.fakes import FakeStreams
from ucm.kernels import host_memory
from ucm.kernels.kernel import NativeKernel
from ucm.kernels.staging import StagedTransfers

both_ways = pytest.mark.parametrize("saving", [True, False], ids=["save", "load"])


def staged(streams, slot_bytes=64):
    return StagedTransfers(NativeKernel(), streams, slot_bytes)


def transfer_is_right(streams, saving):
    """Six chunks cross while a forward pass on their blocks is still queued."""
    cache, layout, data = small_cache()
    slices = chunks(layout, range(6))
    if saving:
        streams.model.append(lambda: cache.view(-1).copy_(data))
        staged(streams).save(slices, pool := torch.zeros_like(data)).result()
        cache.zero_()  # The blocks are reused as soon as the save ends.
        return torch.equal(pool, data)
    streams.model.append(lambda: cache.fill_(1))  # The last pass of the blocks' former owner.
    staged(streams).load(slices, pool := data.clone()).result()
    pool.zero_()  # The lease ends as soon as the load does.
    streams.flush(streams.model)
    return torch.equal(cache.flatten(), data)


@both_ways
def test_transfers_are_right_in_any_order_and_need_every_wait(saving):
    schedules = [None, 1, 2, 3, 4]
    assert all(transfer_is_right(FakeStreams(eager=eager), saving) for eager in schedules)
    transfer_is_right(counted := FakeStreams(), saving)
    for skip in range(1, counted.counts["waits"] + 1):
        outcomes = [transfer_is_right(FakeStreams(skip, eager), saving) for eager in schedules]
        assert not all(outcomes), f"wait {skip} is not needed"


@pytest.mark.parametrize("kind", ["save", "load", "load_for_model"])
def test_a_transfer_that_fails_leaves_nothing_queued(kind):
    _, layout, pool = small_cache()

    def move(streams):
        getattr(staged(streams), kind)(chunks(layout, range(4)), pool).result()

    move(counted := FakeStreams())
    for call in range(1, counted.counts["calls"] + 1):
        with pytest.raises(RuntimeError, match="refused"):
            move(streams := FakeStreams(fail=call))
        assert not any(streams.all[1:])


@both_ways
def test_a_share_crosses_whole_whatever_the_slots_and_pieces(saving, monkeypatch):
    monkeypatch.setattr(host_memory, "PIECE", 4096)
    for seed in range(40):
        case = RandomTransfer(Random(seed), saving)
        transfers = staged(FakeStreams(), 1 if seed % 4 == 0 else case.slot_bytes)
        (transfers.save if saving else transfers.load)(case.slices, case.pool).result()
        assert case.is_right(), f"seed {seed}"


class HeldExecutor:
    """Its jobs run only when their results are asked for."""

    def submit(self, work, *arguments):
        return type("Job", (), {"result": staticmethod(partial(work, *arguments))})


def two_steps_are_right(streams):
    """Each step loads three chunks and reads them. The second is queued before the first runs."""
    cache, layout, data = small_cache()
    pool, transfers, read, jobs = data.clone(), staged(streams), [], []
    for blocks in (slice(0, 3), slice(3, 6)):
        streams.model.append(partial(cache[blocks].fill_, 1))  # A pass of their former owner.
        jobs.append(transfers.load_for_model(chunks(layout, range(6)[blocks]), pool))
        streams.model.append(lambda blocks=blocks: read.append(cache[blocks].clone()))
        if streams.eager == 0:
            streams.flush(streams.model)
    assert not streams.counts["host waits"]
    for job, leased in zip(jobs, pool.chunk(2), strict=True):
        job.result()
        leased.zero_()
    streams.flush(streams.model)
    return torch.equal(torch.cat(read).flatten(), data)


def test_loads_for_the_model_are_right_in_any_order_and_need_every_wait(monkeypatch):
    monkeypatch.setattr("ucm.runtime.executor", lambda name: HeldExecutor())
    schedules = [None, 0, 5, 6]  # The last two streams are those of the model's ring.
    assert all(two_steps_are_right(FakeStreams(eager=eager)) for eager in schedules)
    two_steps_are_right(counted := FakeStreams())
    waits = range(1, counted.counts["waits"] + 1)
    spare = [n for n in waits if all(two_steps_are_right(FakeStreams(n, e)) for e in schedules)]
    assert not spare


def test_a_load_for_the_model_is_copied_during_the_step_before():
    _, layout, pool = small_cache()
    streams = FakeStreams()
    streams.model.clock = 100
    staged(streams).load_for_model(chunks(layout, [0, 1]), pool).result()
    assert streams.model.clock == 102  # Two scatters, and no copy.
