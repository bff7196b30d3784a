import os
import threading

import pytest
import torch

from tests.fake_gpu.driver import FakeDriver
from tests.kernels.fakes import CUDA, FakeCudart
from ucm import runtime
from ucm.kernels import host_memory
from ucm.kernels.host_memory import Registration

PIECE = 4096


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(host_memory, "PIECE", PIECE)
    return torch.full((3 * PIECE + 100,), 7, dtype=torch.uint8)


def test_pieces_are_registered_in_order_and_count_only_afterwards(pool, monkeypatch):
    driver, registration, seen = FakeCudart(monkeypatch), Registration(pool, CUDA), []
    driver.while_registering = lambda: seen.append(registration.registered)
    assert registration.first() and registration.registered == PIECE
    assert registration.rest() and registration.registered == len(pool)
    assert seen == [0, PIECE, 2 * PIECE, 3 * PIECE]
    registration.close()
    assert not driver.ranges and (pool == 7).all()


@pytest.mark.parametrize("limit", [0, 2])
def test_a_refusal_keeps_the_pieces_before_it(pool, monkeypatch, limit):
    driver, registration = FakeCudart(monkeypatch, limit), Registration(pool, CUDA)
    assert registration.first() == (limit > 0)
    assert not registration.rest()
    assert registration.registered == sum(driver.ranges.values()) == limit * PIECE


def test_close_does_not_wait_for_a_driver_that_hangs_and_cleans_up_later(pool, monkeypatch):
    monkeypatch.setattr(host_memory, "CLOSE_SECONDS", 0.01)
    driver, registration = FakeCudart(monkeypatch), Registration(pool, CUDA)
    registration.first()
    entered, released, calls = threading.Event(), threading.Event(), []
    driver.while_registering = lambda: (calls.append(1), entered.set(), released.wait())
    spawn, spawned = runtime.spawn, []
    monkeypatch.setattr(runtime, "spawn", lambda work: spawned.append(spawn(work)) or spawned[-1])
    runtime.spawn(registration.rest)
    entered.wait()

    registration.close()

    released.set()
    for future in spawned:
        future.result()
    assert len(calls) == 1 and not driver.ranges


def test_on_the_cpu_nothing_is_registered_or_refused(pool):
    registration = Registration(pool, torch.device("cpu"))
    assert registration.first() and registration.rest() and (pool == 7).all()
    registration.close()


def test_a_scratch_pool_needs_no_memfd_from_python(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # As on conda-forge's Python.
    with host_memory.scratch_pool(8192, torch.device("cpu")) as registration:
        assert len(registration.pool) == 8192


def test_registering_cannot_end_the_capture_of_a_cuda_graph(pool, monkeypatch):
    driver, cudart, modes = FakeDriver(), FakeCudart(monkeypatch), []
    monkeypatch.setattr(host_memory, "NVIDIA_DRIVER", driver.path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    cudart.while_registering = lambda: modes.append(driver.capture_mode())
    assert runtime.spawn(Registration(pool, CUDA).first).result()
    assert modes == [2] and driver.capture_mode() == 0  # Relaxed there, and still global here.
