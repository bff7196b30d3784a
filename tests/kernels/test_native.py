"""The native engine, against a fake driver that delays work as CUDA may."""

import gc
import mmap
import os
import platform
import subprocess
import sys
import threading
import time
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import closing, contextmanager
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.fake_gpu import driver as fake
from tests.kernels.caches import RandomTransfer, chunks, round_trips, small_cache
from ucm.bench.kernels import CASES, CHUNK_TOKENS
from ucm.kernels import host_memory
from ucm.kernels.layout import CacheSlice, Layout, Place
from ucm.kernels.native import EngineOptions, NativeTransfers

MIB, GIB = 1 << 20, 1 << 30
KINDS = ["save", "load", "staged load", "load_for_model"]
every_kind = pytest.mark.parametrize("kind", KINDS)

# Which streams run ahead, as bits. The model's is the first, and each ring has two more.
SCHEDULES = [0, 0b1, 0b0101010, 0b1010100, 0b0101011, 0b1010101]


@contextmanager
def engine(pool, kind="load", options=None, **settings):
    """Registers the pool, unless the kind is a staged load. Fails if the driver is misused."""
    with closing(fake.FakeDriver(**settings)) as driver:
        options = (options or EngineOptions(64, 2, 2, 4096))._replace(driver_path=driver.path)
        transfers = NativeTransfers(0, lambda: driver.model_stream, options)
        if kind != "staged load":
            for start, stop in host_memory.pieces(0, len(pool)):
                driver.register(pool.data_ptr() + start, stop - start)
            transfers.start([], SimpleNamespace(pool=pool, registered=len(pool)))
        move = getattr(transfers, kind.removeprefix("staged "))
        yield SimpleNamespace(driver=driver, transfers=transfers, move=move)
        skips = driver.state.skipped_stream_wait or driver.state.skipped_host_wait
        assert skips or not driver.state.misuses


@every_kind
def test_a_share_crosses_whole_whatever_the_slots_tables_and_pieces(kind, monkeypatch):
    monkeypatch.setattr(host_memory, "PIECE", 4096)
    for seed in range(60):
        random = Random(seed)
        case = RandomTransfer(random, saving=kind == "save")
        slots, blocks = random.randint(1, 4), random.choice([1, 3, 32])
        options = EngineOptions(case.slot_bytes, slots, blocks, random.choice([416, 4096]))
        with engine(case.pool, kind, options, eager_streams=random.choice(SCHEDULES)) as gpu:
            gpu.move(case.slices, case.pool).result()
        assert case.is_right(), f"seed {seed}"


def is_right_beside_the_model(gpu, kind, cache, layout, pool):
    """Six chunks cross while a forward pass on their blocks is still queued."""
    data, ones = pool.clone(), torch.ones_like(cache)
    try:
        if kind == "save":
            pool.zero_()
        gpu.driver.queue_copy(cache, data if kind == "save" else ones)
        gpu.move(chunks(layout, range(6)), pool).result()
        (cache if kind == "save" else pool).zero_()  # Its owner gives it away at once.
    finally:
        gpu.driver.flush()
    return torch.equal(pool if kind == "save" else cache.flatten(), data)


def one_transfer(kind, **settings):
    cache, layout, pool = small_cache()
    with engine(pool, kind, **settings) as gpu:
        return is_right_beside_the_model(gpu, kind, cache, layout, pool), gpu.driver.state


def two_steps(**settings):
    """Each step loads three chunks and reads them. The second is queued before the first runs."""
    cache, layout, pool = small_cache()
    data, ones, read = pool.clone(), torch.ones_like(cache), torch.zeros_like(cache)
    with engine(pool, "load_for_model", holds_host_waits=1, **settings) as gpu:
        jobs = []
        for blocks in (slice(0, 3), slice(3, 6)):
            gpu.driver.queue_copy(cache[blocks], ones[blocks])  # A pass of their former owner.
            jobs.append(gpu.move(chunks(layout, range(6)[blocks]), pool))
            gpu.driver.queue_copy(read[blocks], cache[blocks])
        gpu.driver.set(holds_host_waits=0)
        for job in jobs:
            job.result()
        pool.zero_()
        gpu.driver.flush()
        return torch.equal(read.flatten(), data), gpu.driver.state


def spare_waits(run, name):
    """The waits of that name which can be left out, whichever streams run ahead."""
    count = getattr(run()[1], f"{name}s")
    assert count
    return [
        number
        for number in range(1, count + 1)
        if all(run(eager_streams=each, **{f"skipped_{name}": number})[0] for each in SCHEDULES)
    ]


@every_kind
def test_a_transfer_is_right_in_any_order(kind):
    assert all(one_transfer(kind, eager_streams=each)[0] for each in range(128))


def test_steps_with_synchronous_loads_are_right_in_any_order_and_need_every_wait():
    assert all(two_steps(eager_streams=each)[0] for each in range(128))
    assert not spare_waits(two_steps, "stream_wait")


@pytest.mark.parametrize(
    "kind, name",
    [
        ("save", "stream_wait"),
        ("save", "host_wait"),
        ("load", "host_wait"),
        ("load_for_model", "host_wait"),
    ],
)
def test_the_fake_driver_shows_any_wait_that_is_left_out(kind, name):
    assert not spare_waits(lambda **settings: one_transfer(kind, **settings), name)


@every_kind
@pytest.mark.parametrize("is_lost", [0, 1], ids=["once", "for good"])
def test_an_error_at_any_call_is_reported_or_harmless_and_leaves_nothing_queued(kind, is_lost):
    options = EngineOptions(64, 2, 2, 192)  # With tables so small, their halves take turns.
    failures, number = 0, 0
    while True:
        number += 1
        cache, layout, pool = small_cache()
        with engine(pool, kind, options) as gpu:
            failing_call = gpu.driver.state.calls + number
            gpu.driver.set(failing_call=failing_call, is_lost=is_lost)
            try:
                assert is_right_beside_the_model(gpu, kind, cache, layout, pool), f"call {number}"
            except RuntimeError as error:
                assert "failed with CUDA error 999" in str(error)
                failures += 1
            assert not gpu.driver.state.queued, f"call {number}"
            if gpu.driver.state.calls < failing_call:
                break
            if not is_lost:
                round_trips(gpu.transfers, cache, layout, pool)
    assert failures > 5  # The others hit what only tidies up or tells the time.


def test_an_error_at_any_call_of_the_start_raises_and_leaks_nothing():
    def start(driver):
        return NativeTransfers(0, lambda: 0, EngineOptions(64, 2, driver_path=driver.path))

    gc.collect()
    transfers = start(driver := fake.FakeDriver())
    calls = driver.state.calls
    del transfers
    assert not driver.state.live_handles
    for number in range(1, calls - 1):  # The last two only leave the context.
        with pytest.raises(RuntimeError, match="CUDA error 999"):
            start(driver := fake.FakeDriver(failing_call=number))
        assert not driver.state.live_handles and not driver.state.misuses


def test_transfers_leak_nothing_and_end_no_capture_of_a_cuda_graph():
    cache, layout, pool = small_cache()
    gc.collect()
    with engine(pool, is_capturing=1) as gpu:
        handles, mode = gpu.driver.state.live_handles, gpu.driver.capture_mode()
        round_trips(gpu.transfers, cache, layout, pool)
        assert gpu.transfers.measure_link(pool) > 0
        assert (gpu.driver.state.live_handles, gpu.driver.capture_mode()) == (handles, mode)


def test_a_device_that_cannot_reach_host_memory_loads_through_slots():
    is_right, state = one_transfer("load", cannot_reach_host_memory=1)
    assert is_right and state.launches == 6


@pytest.mark.parametrize("milliseconds, seconds", [(2, 0.004), (0, 0), (-3, 0)])
def test_event_times_that_make_no_sense_count_as_unknown(milliseconds, seconds):
    _, layout, pool = small_cache()
    with engine(pool, "load_for_model", event_milliseconds=milliseconds) as gpu:
        assert gpu.move(chunks(layout, [0, 1]), pool).result() == pytest.approx(seconds)


@every_kind
@pytest.mark.parametrize("bad", [(6, 0, 4, 0, 4, 0), (0, 0, 4, 321, 4, 0), (0, 0, 4, -16, 4, 0)])
def test_a_run_out_of_bounds_is_refused_before_anything_is_queued(kind, bad):
    _, layout, pool = small_cache()
    with engine(pool, kind) as gpu:
        with pytest.raises(IndexError):
            gpu.move([*chunks(layout, [1]), CacheSlice(layout, np.array([bad]))], pool)
        assert not gpu.driver.state.copies


def test_a_device_that_hangs_blocks_no_caller_and_no_synchronous_load():
    cache, layout, pool = small_cache()
    with engine(pool, holds_host_waits=1) as gpu:
        jobs = [gpu.move(chunks(layout, [0, 1, 2]), pool)]
        jobs.append(gpu.transfers.load_for_model(chunks(layout, [3, 4, 5]), pool))
        gpu.driver.flush()
        assert cache[3:].any() and not cache[:3].any()
        with pytest.raises(FutureTimeout):
            jobs[0].result(0.01)
        del gpu.transfers, gpu.move  # Nor does the engine's end wait.
        gpu.driver.set(holds_host_waits=0)
        assert not any(job.exception() for job in jobs)
    assert torch.equal(cache.flatten(), pool)


def untouched(size):
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)


def a_gib(case):
    count = -(-GIB // case.chunk_bytes)
    pool, blocks = untouched(count * case.chunk_bytes), CHUNK_TOKENS // case.block_tokens
    page = [case.heads, case.block_tokens][:: 1 if case.heads_first else -1]
    cache = untouched(len(pool)).view(case.layers, -1, *page, case.row_bytes)
    axis = 1 if case.heads_first else 2
    layout = Layout.dense([layer.select(axis, h) for h in range(case.heads) for layer in cache])
    places = [Place(n * case.chunk_bytes, CHUNK_TOKENS) for n in range(count)]
    tables = np.arange(count * blocks).reshape(count, blocks)
    return [
        CacheSlice(layout, np.concatenate(list(map(layout.by_block_table, tables, places))))
    ], pool


@pytest.mark.parametrize("case", CASES[3:], ids=lambda case: case.title)
def test_a_gib_takes_one_launch_to_load_and_one_for_each_slot_otherwise(case):
    slices, pool = a_gib(case)
    for kind in KINDS:
        with engine(pool, kind, EngineOptions(16 * MIB), is_dry=1) as gpu:
            gpu.move(slices, pool).result()
            launches = gpu.driver.state.launches
        assert launches == 1 if kind == "load" else 64 <= launches <= 2 * 64


@contextmanager
def keeping_the_interpreter_lock():
    """No other thread gets the lock unless this one lets go of it. Yields a list that has an entry
    for each time that another thread has found it free."""
    turns, stop = [], threading.Event()

    def witness():
        while not stop.wait(0.0001):
            turns.append(True)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    gc.collect()  # A tensor that is freed lets go of the lock.
    (thread := threading.Thread(target=witness)).start()
    turns.clear()  # It had the lock while this thread waited for it to start.
    try:
        yield turns
    finally:
        stop.set()
        sys.setswitchinterval(interval)
        thread.join()


@every_kind
def test_a_gib_needs_the_interpreter_lock_only_for_the_call_that_starts_it(kind):
    slices, pool = a_gib(CASES[3])
    options = EngineOptions(16 * MIB)
    with engine(pool, kind, options, is_dry=1) as gpu, keeping_the_interpreter_lock() as turns:
        job = gpu.move(slices, pool)
        if kind == "load_for_model":  # That call lets go of the lock once, while it queues.
            turns.clear()
        deadline = time.monotonic() + 60
        while not job.done() and time.monotonic() < deadline:
            pass
        assert job.done() and not turns and gpu.driver.state.launches


@pytest.mark.extended
@pytest.mark.slow
def test_threadsanitizer_finds_no_race_unless_the_engine_is_misused(tmp_path):
    driver, program = fake.build_driver(), tmp_path / "stress"
    sources = [Path(__file__).with_name("engine_stress.cpp"), *fake.UCM_SOURCES.glob("gpu/*.cpp")]
    sources += [fake.UCM_SOURCES / "move.cpp", fake.UCM_SOURCES / "copy.cpp"]
    (tmp_path / "all.cpp").write_text("".join(f'#include "{source}"\n' for source in sources))
    command = ["g++", *fake.FLAGS, "-fsanitize=thread", tmp_path / "all.cpp", driver, "-ldl"]
    subprocess.run([*command, f"-Wl,-rpath,{driver.parent}", "-o", program], check=True)
    # The fake's own lock would order all threads, and so hide their races.
    (tmp_path / "ignored").write_text(f"called_from_lib:{driver.name}\n")
    environment = os.environ | {"TSAN_OPTIONS": f"halt_on_error=1 suppressions={tmp_path}/ignored"}
    ptx = Path(host_memory.__file__).with_name("move.ptx")

    def run(*more):
        # ThreadSanitizer cannot start with the widest randomisation of addresses.
        command = ["setarch", platform.machine(), "-R", program, driver, ptx, *more]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    clean = run()
    assert (clean.stdout, clean.stderr) == ("0 wrong", "")
    assert "data race" in run("misuse").stderr
