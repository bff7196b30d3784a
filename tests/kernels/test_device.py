"""The choice of a way to move a device's bytes, and transfers during the pool's registration."""

import gc
from contextlib import closing

import pytest
import torch

from tests.fake_gpu.driver import FakeDriver
from tests.kernels.caches import chunks, round_trips, small_cache
from tests.kernels.fakes import CUDA, FakeCudart, FakeStreams
from ucm.kernels import host_memory
from ucm.kernels.device import DeviceTransfers, slot_bytes_for, transfers_for
from ucm.kernels.host_memory import Registration
from ucm.kernels.kernel import NativeKernel
from ucm.kernels.native import EngineOptions, NativeTransfers
from ucm.kernels.staging import StagedTransfers

MIB, GIB = 1 << 20, 1 << 30


class Card:
    """A fake one. The native engine's streams and torch's are apart, so torch's run at once."""

    def __init__(self, monkeypatch, **options):
        self.driver = FakeDriver()
        self.cudart = FakeCudart(monkeypatch, driver=self.driver)
        self.streams = FakeStreams(cudart=self.cudart)
        self.streams.create = lambda: self.streams.model
        self.streams.eager = 0
        self.kernel = NativeKernel()
        self._options = {"driver_path": self.driver.path} | options
        self.transfers = DeviceTransfers(
            self.streams, {"first": self._native, "second": self._staged}
        )

    def _native(self, slot_bytes):
        options = EngineOptions(slot_bytes)._replace(**self._options)
        return NativeTransfers(0, lambda: self.driver.model_stream, options)

    def _staged(self, slot_bytes):
        return StagedTransfers(self.kernel, self.streams, slot_bytes)


@pytest.mark.parametrize("width", [16, 8192])
@pytest.mark.parametrize("options", [{}, {"driver_path": "absent"}], ids=["native", "staged"])
def test_transfers_are_right_while_the_pool_is_being_registered(width, options, monkeypatch):
    cache, layout, pool = small_cache(width)
    monkeypatch.setattr("ucm.kernels.self_check.POOL_BYTES", 64 * width)
    monkeypatch.setattr(host_memory, "PIECE", 10 * width)  # Two chunks and a half.
    card = Card(monkeypatch, **options)
    transfers = card.transfers
    with closing(Registration(pool, CUDA)) as registration:
        transfers.start([layout], registration)
        assert len(transfers.refused) == len(options) and not card.cudart.ranges
        card.cudart.while_registering = lambda: round_trips(transfers, cache, layout, pool)
        assert registration.first() and registration.rest()
        round_trips(transfers, cache, layout, pool)
        round_trips(transfers, cache, layout, pool.clone())  # Not the registered pool.
    round_trips(transfers, cache, layout, pool)
    assert not card.driver.state.misuses


@pytest.mark.parametrize(
    "fault, second_works, refused",
    [
        ({}, True, []),
        ({"failing_call": 1}, True, ["first"]),
        ({"is_dry": 1}, True, ["first"]),
        ({"is_dry": 1}, False, ["first", "second"]),
    ],
)
def test_what_fails_its_check_is_not_used(fault, second_works, refused, monkeypatch):
    cache, layout, pool = small_cache()
    # An earlier test's engine calls the driver when it is freed, and would take the failing call.
    gc.collect()
    card = Card(monkeypatch)
    card.driver.set(**fault)
    if not second_works:
        card.kernel.prepare = lambda batches, _: [lambda: None] * len(batches)
    card.transfers.start([layout], Registration(pool, CUDA))
    assert list(card.transfers.refused) == refused
    assert card.transfers.name == ["native CUDA", card.kernel.name, "torch"][len(refused)]
    round_trips(card.transfers, cache, layout, pool)


def test_a_device_on_which_no_way_works_fails_to_start(monkeypatch):
    _, layout, pool = small_cache()
    card = Card(monkeypatch, driver_path="absent")
    card.streams.launch = lambda stream, kernel: None
    with pytest.raises(RuntimeError, match="wrong bytes"):
        card.transfers.start([layout], Registration(pool, CUDA))


def test_a_chunk_too_large_for_the_native_slots_crosses_all_the_same(monkeypatch):
    _, layout, pool = small_cache()
    card = Card(monkeypatch, slot_bytes=1024)
    card.transfers.start([layout], Registration(pool, CUDA))
    cache, layout, pool = small_cache(512)
    card.transfers.load(chunks(layout, range(6)), pool).result()
    card.transfers.save(chunks(layout, range(6)), saved := torch.zeros_like(pool)).result()
    assert torch.equal(cache.flatten(), pool) and torch.equal(saved, pool)
    assert not card.transfers.refused


@pytest.mark.parametrize("device", ["cpu", "native", "staged"])
def test_starting_and_measuring_change_nothing(device, monkeypatch):
    cache, layout, pool = small_cache()
    cache.fill_(3)
    before, transfers = pool.clone(), transfers_for(torch.device("cpu"))
    if device != "cpu":
        options = {"driver_path": "absent"} if device == "staged" else {}
        transfers = Card(monkeypatch, **options).transfers
    transfers.start([layout], Registration(pool, CUDA))
    assert transfers.measure_link(pool) > 0
    assert (cache == 3).all() and torch.equal(pool, before)
    round_trips(transfers, cache, layout, pool)


@pytest.mark.parametrize("free", [0, 300 * MIB, 512 * MIB, GIB, 80 * GIB])
def test_staging_takes_a_small_share_of_the_free_memory(free):
    assert 64 * MIB <= 16 * slot_bytes_for(free) <= min(max(64 * MIB, free // 4), 256 * MIB)


def test_a_synchronous_load_has_96_mib_of_slots_beside_vllms_extensible_cache():
    options = EngineOptions(slot_bytes_for(512 * MIB))
    assert options.model_slots * options.slot_bytes == 96 * MIB
