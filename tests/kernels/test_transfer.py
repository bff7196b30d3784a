"""Transfers as the worker sees them. `benchmarks.gpu_check` runs them on real streams."""

import mmap
from contextlib import closing
from functools import partial
from random import Random

import numpy as np
import pytest
import torch

from tests.kernels.caches import GPU, noise
from tests.kernels.fakes import CUDA, FakeDriver, FakeStreams
from ucm.bench.kernels import CASES, CHUNK_TOKENS
from ucm.kernels import host_memory, triton_move
from ucm.kernels.device import DeviceTransfers, slot_sizes
from ucm.kernels.host_memory import Registration
from ucm.kernels.kernel import NativeKernel, TritonKernel
from ucm.kernels.layout import Layout, Place
from ucm.kernels.paths.staged import SLOTS
from ucm.kernels.transfer import transfers_for

MIB, GIB = 1 << 20, 1 << 30


class HostTriton(TritonKernel):
    """With a GPU, Triton has no interpreter, so another kernel moves the fake device's bytes."""

    def prepare(self, batches, to_cache, programs=None):
        launches = super().prepare(batches, to_cache, programs)
        return NativeKernel().prepare(batches, to_cache) if GPU else launches


def chunks(layout, blocks):
    """One block in each chunk, and the chunks in the order of the blocks' numbers."""
    rows = layout.block_rows
    places = [Place(block * rows * layout.row_bytes, rows) for block in blocks]
    return np.concatenate(list(map(layout.by_block_table, [[b] for b in blocks], places)))


def small_cache(width=16):
    cache = torch.zeros(6, 4, width, dtype=torch.uint8)
    return cache, Layout.dense([cache]), noise(cache.numel(), Random(0))


@pytest.fixture
def small_slots(monkeypatch):
    monkeypatch.setattr("ucm.kernels.device.slot_sizes", lambda free: (64, 64))


def two_steps_are_right(streams):
    """Each step loads three chunks and reads them. The second is queued before the first runs."""
    cache, layout, data = small_cache()
    pool, transfers, read, ends = data.clone(), DeviceTransfers(NativeKernel(), streams), [], []
    for blocks in (slice(0, 3), slice(3, 6)):
        streams.model.append(partial(cache[blocks].fill_, 1))  # A pass of their former owner.
        ends.append(transfers.load_for_model(layout, chunks(layout, range(6)[blocks]), pool))
        streams.model.append(lambda blocks=blocks: read.append(cache[blocks].clone()))
        if streams.eager == 0:
            streams.flush(streams.model)
    assert not streams.counts["host waits"]
    for end, leased in zip(ends, pool.chunk(2), strict=True):
        end()
        leased.zero_()
    streams.flush(streams.model)
    return torch.equal(torch.cat(read).flatten(), data)


def test_loads_for_the_model_are_right_in_any_order_and_need_every_wait(small_slots):
    schedules = [None, 0, 5, 6]  # The last two streams are those of the model's ring.
    assert all(two_steps_are_right(FakeStreams(eager=eager)) for eager in schedules)
    two_steps_are_right(counted := FakeStreams())
    waits = range(1, counted.counts["waits"] + 1)
    spare = [n for n in waits if all(two_steps_are_right(FakeStreams(n, e)) for e in schedules)]
    assert not spare


def test_a_load_for_the_model_that_fails_leaves_nothing_queued(small_slots):
    _, layout, pool = small_cache()

    def load(streams):
        DeviceTransfers(NativeKernel(), streams).load_for_model(
            layout, chunks(layout, [0, 1]), pool
        )

    load(counted := FakeStreams())
    for call in range(1, counted.counts["calls"] + 1):
        with pytest.raises(RuntimeError, match="refused"):
            load(streams := FakeStreams(fail=call))
        assert not any(streams.all[1:])


def test_a_load_for_the_model_is_copied_during_the_step_before(small_slots):
    _, layout, pool = small_cache()
    streams = FakeStreams()
    streams.model.clock = 100
    DeviceTransfers(NativeKernel(), streams).load_for_model(layout, chunks(layout, [0, 1]), pool)
    assert streams.model.clock == 102  # Two scatters, and no copy.


def test_a_load_for_the_model_passes_a_background_load(small_slots):
    cache, layout, pool = small_cache()
    streams = FakeStreams()
    transfers, synchronize = DeviceTransfers(NativeKernel(), streams), streams.synchronize

    def while_the_background_load_waits(event):
        streams.synchronize = synchronize
        transfers.load_for_model(layout, chunks(layout, [3, 4, 5]), pool)()
        assert cache[3:].any() and not cache[:3].any()
        synchronize(event)

    streams.synchronize = while_the_background_load_waits
    transfers.load(layout, chunks(layout, [0, 1, 2]), pool, transfers.mark())
    assert torch.equal(cache.flatten(), pool)


def round_trips(transfers, cache, layout, pool):
    data, runs = noise(len(pool), Random(1)), chunks(layout, range(len(cache)))
    pool.zero_()
    cache.view(-1).copy_(data)
    assert transfers.save(layout, runs, pool, transfers.mark()) > 0
    assert torch.equal(pool, data)
    cache.zero_()
    assert transfers.load(layout, runs, pool, transfers.mark()) > 0
    assert torch.equal(cache.flatten(), data)
    cache.zero_()
    assert transfers.load_for_model(layout, runs, pool)() > 0
    assert torch.equal(cache.flatten(), data)


@pytest.mark.parametrize("width", [16, 8192])
def test_transfers_are_right_while_the_pool_is_being_registered(width, monkeypatch):
    cache, layout, pool = small_cache(width)
    driver = FakeDriver(monkeypatch)
    transfers = DeviceTransfers(HostTriton(), FakeStreams(driver=driver))
    transfers.warm_up(layout, pool)
    assert not transfers.refused and not driver.ranges
    monkeypatch.setattr(host_memory, "PIECE", 10 * width)  # Two chunks and a half.
    driver.while_registering = lambda: round_trips(transfers, cache, layout, pool)
    with closing(Registration(pool, CUDA)) as registration:
        transfers.use(registration)
        assert registration.first() and registration.rest()
        round_trips(transfers, cache, layout, pool)
        round_trips(transfers, cache, layout, pool.clone())  # Not the registered pool.
    round_trips(transfers, cache, layout, pool)


def no_batches(*_):
    raise AttributeError("undefined symbol: cuMemcpyBatchAsync")


@pytest.mark.parametrize("width", [16, 8192])
@pytest.mark.parametrize(
    "method, broken, refused",
    [
        ("copy_batch", no_batches, "batched copies out"),
        ("copy_batch", lambda *_: None, "batched copies in"),
        ("reaches", lambda *_: False, "kernel on host memory"),
        ("prepare", lambda batches, *_: [lambda: None] * len(batches), "triton"),
    ],
)
def test_what_fails_its_check_is_not_used(method, broken, refused, width, monkeypatch):
    cache, layout, pool = small_cache(width)
    kernel, streams = HostTriton(), FakeStreams(driver=FakeDriver(monkeypatch))
    setattr(kernel if method == "prepare" else streams, method, broken)
    transfers = DeviceTransfers(kernel, streams)
    transfers.use(registration := Registration(pool, CUDA))
    registration.first()
    transfers.warm_up(layout, pool)
    assert any(refused in name for name in transfers.refused)
    round_trips(transfers, cache, layout, pool)


def test_a_device_on_which_no_path_works_fails_to_warm_up(monkeypatch):
    _, layout, pool = small_cache()
    streams = FakeStreams(driver=FakeDriver(monkeypatch))
    streams.launch = lambda stream, kernel: None
    with pytest.raises(RuntimeError, match="wrong bytes"):
        DeviceTransfers(HostTriton(), streams).warm_up(layout, pool)


@pytest.mark.parametrize("device", ["cpu", "fake"])
def test_warming_up_and_measuring_change_nothing(device, monkeypatch):
    cache, layout, pool = small_cache()
    cache.fill_(3)
    before, transfers = pool.clone(), transfers_for(torch.device("cpu"))
    if device == "fake":
        transfers = DeviceTransfers(HostTriton(), FakeStreams(driver=FakeDriver(monkeypatch)))
    transfers.warm_up(layout, pool)
    assert transfers.measure_link(pool) > 0
    assert (cache == 3).all() and torch.equal(pool, before)
    round_trips(transfers, cache, layout, pool)


@pytest.mark.parametrize("free", [0, 300 * MIB, GIB, 2 * GIB, 5 * GIB, 80 * GIB])
def test_staging_takes_a_small_share_of_the_free_memory(free):
    background, for_model = slot_sizes(free)
    assert SLOTS * (2 * background + for_model) <= min(max(64 * MIB, free // 16), 352 * MIB)
    assert for_model >= background >= 10 * MIB


def untouched(size):
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)


@pytest.mark.parametrize("case", CASES[3:], ids=lambda case: case.title)
def test_each_operation_moves_a_gib_by_its_path_with_one_table_and_one_wait(case, monkeypatch):
    count = -(-GIB // case.chunk_bytes)
    pool, blocks = untouched(count * case.chunk_bytes), CHUNK_TOKENS // case.block_tokens
    page = [case.heads, case.block_tokens][:: 1 if case.heads_first else -1]
    cache = untouched(len(pool)).view(case.layers, -1, *page, case.row_bytes)
    axis = 1 if case.heads_first else 2
    layout = Layout.dense([layer.select(axis, h) for h in range(case.heads) for layer in cache])
    places = [Place(n * case.chunk_bytes, CHUNK_TOKENS) for n in range(count)]
    tables = np.arange(count * blocks).reshape(count, blocks)
    runs = np.concatenate(list(map(layout.by_block_table, tables, places)))
    monkeypatch.setattr(host_memory, "prefault", lambda *_: None)
    streams = FakeStreams(driver=FakeDriver(monkeypatch), free=6 * GIB)
    transfers, registration = DeviceTransfers(HostTriton(), streams), Registration(pool, CUDA)
    assert registration.first() and registration.rest()
    transfers.use(registration)
    transfers.warm_up(layout, pool)
    streams.dry = True
    monkeypatch.setattr(triton_move, "upload", lambda *_: streams.counts.update(["tables"]))

    def launches_and_copies(transfer):
        streams.counts.clear()
        transfer(layout, runs, pool, transfers.mark())
        counts = streams.counts
        assert counts["tables"] == counts["host waits"] == 1 and counts["bytes"] == 0
        return counts["launches"], counts["copies"]

    assert launches_and_copies(transfers.load) == (1, 0)
    assert launches_and_copies(lambda *given: transfers.load_for_model(*given[:3])()) == (8, 8)
    launches, copies = launches_and_copies(transfers.save)
    assert 64 <= launches == copies <= 2 * 64  # Slots of 16 MiB, at least half full on average.
