import mmap
import threading
from importlib import import_module
from importlib.util import find_spec
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton

from tests.kernels.caches import DEVICE, noise, random_cache, slots_of
from ucm.kernels import triton_move
from ucm.kernels.kernel import NativeKernel, TorchKernel, TritonKernel, best_kernel
from ucm.kernels.layout import KernelBatch, Layout, Place

CPU = torch.device("cpu")
NATIVE = "ucm.kernels._native"  # The host of scripts/gpu-check may lack it.
INSTRUCTION_SETS = import_module(NATIVE).instruction_sets() if find_spec(NATIVE) else []
KERNELS = [
    pytest.param(TorchKernel(), DEVICE, id="torch"),
    pytest.param(TritonKernel(), DEVICE, id="triton"),
    *(pytest.param(NativeKernel(name, 3), CPU, id=name) for name in INSTRUCTION_SETS),
]
every_kernel = pytest.mark.parametrize("kernel, device", KERNELS)


def random_batch(random, cache, layout):
    """Several chunks, by block table and by slot mapping, on blocks that they do not share."""
    free = random.sample(range(layout.blocks), layout.blocks)
    chunks, tables, offset = [], [], random.choice([0, 1, 16, 4096])
    while free:
        blocks = [free.pop() for _ in range(random.randint(1, min(3, len(free))))]
        rows = random.randint(1, len(blocks) * layout.block_rows)
        slots = slots_of(blocks, layout.block_rows, rows)
        before = random.choice([0, 0, 5])
        place = Place(offset, before + rows + random.choice([0, 0, 3]), before)
        if random.random() < 0.6:
            tables.append(layout.by_block_table(blocks, place, rows))
        else:
            slots = [random.choice([slot, slot, -1]) for slot in random.sample(slots, rows)[:6]]
            tables.append(layout.by_slot_mapping(slots, place))
        chunks.append((slots, place))
        offset += place.chunk_rows * cache.row_bytes + random.choice([0, 16, 64])
    return chunks, np.concatenate(tables), offset + 7


@pytest.mark.slow
@every_kernel
@pytest.mark.parametrize("to_cache", [False, True], ids=["gather", "scatter"])
def test_moves_the_right_bytes_and_touches_nothing_else(kernel, device, to_cache):
    for seed in range(40):
        random = Random(seed)
        cache = random_cache(random)
        memory = cache.memory.to(device, copy=True)
        layout = cache.layout(memory)
        chunks, runs, size = random_batch(random, cache, layout)
        expected = noise(size, random)
        buffer = expected.to(device, copy=True)
        for slots, place in chunks:
            for in_cache, in_buffer in cache.pairs(cache.memory, expected, slots, place):
                in_cache.copy_(in_buffer) if to_cache else in_buffer.copy_(in_cache)

        (kernel.scatter if to_cache else kernel.gather)(layout, runs, buffer)

        assert torch.equal(memory.cpu(), cache.memory), f"seed {seed}"
        assert torch.equal(buffer.cpu(), expected), f"seed {seed}"


@every_kernel
def test_pages_wider_than_a_tile_and_batches_split_over_threads(kernel, device):
    width = 9000 if isinstance(kernel, TritonKernel) and device == CPU else 1_500_001
    cache = noise(2 * 7 * width, Random(0)).view(2, 7, 1, width).to(device)
    layout, blocks = Layout.dense(list(cache)), [6, 0, 3, 2, 5]
    buffer = torch.zeros(2 * 5 * width, dtype=torch.uint8, device=device)
    kernel.gather(layout, layout.by_block_table(blocks, Place(0, 5)), buffer)
    assert torch.equal(buffer, cache[:, blocks].flatten())


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("width", [4096, 16320, 16384, 16447, 24575, 65536])
def test_the_native_loops_agree_at_their_borders_and_in_many_pieces(name, width):
    count, kernel = (9 << 20) // width, NativeKernel(name, 3)
    source, blocks = noise(count * width, Random(width)), Random(0).sample(range(count), count)
    for shift in (0, 1, 64):
        memory = torch.zeros(len(source) + 128, dtype=torch.uint8)
        cache = memory[shift : shift + len(source)].view(count, 1, width)
        layout = Layout.dense([cache])
        kernel.scatter(layout, layout.by_block_table(blocks, Place(0, count)), source)
        assert torch.equal(cache[blocks].flatten(), source)
        assert not memory[:shift].any() and not memory[shift + len(source) :].any()


def sparse(size, device):
    if device != CPU:
        return torch.zeros(size, dtype=torch.uint8, device=device)
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)


@every_kernel
@pytest.mark.parametrize("far", [(1 << 31) + 4096, (1 << 32) + 4096])
def test_offsets_past_32_bits(kernel, device, far):
    memory, buffer = sparse(far + 4096, device), sparse(far + 4096, device)
    layout = Layout.dense([memory.as_strided((3, 4, 64), (far // 2, 64, 1))])
    page = noise(256, Random(1)).to(device)
    memory[far : far + 256] = page

    kernel.gather(layout, layout.by_block_table([2], Place(far, 4)), buffer)
    kernel.scatter(layout, layout.by_slot_mapping([4, 5, 6, 7], Place(far, 4)), buffer)

    assert torch.equal(buffer[far : far + 256], page)
    assert torch.equal(memory[far // 2 : far // 2 + 256], page)
    assert not memory[:8192].any() and not buffer[:8192].any()  # Where a wrapped offset would land.


@every_kernel
@pytest.mark.parametrize(
    "bad",
    [
        (4, 0, 4, 0, 4, 0),  # A block past the last.
        (-1, 0, 4, 0, 4, 0),
        (0, 1, 4, 0, 4, 0),  # Rows past the block's end.
        (0, 0, 0, 0, 4, 0),
        (0, 0, 4, 1, 4, 0),  # One byte past the buffer.
        (0, 0, 4, -16, 4, 0),
        (0, 0, 4, 0, 4, 1),  # Rows past the chunk's end.
        (0, 0, 4, 0, 1 << 60, 0),  # Wraps around in 64 bits.
        (0, (1 << 63) - 1, 4, 0, 4, 0),
    ],
)
def test_a_run_out_of_bounds_is_refused_before_anything_moves(kernel, device, bad):
    cache = torch.zeros(4, 4, 16, dtype=torch.uint8, device=device)
    buffer = torch.ones(64, dtype=torch.uint8, device=device)
    with pytest.raises(IndexError):
        kernel.scatter(Layout.dense([cache]), np.array([(0, 0, 4, 0, 4, 0), bad]), buffer)
    assert not cache.any()


def test_the_cpu_gets_the_native_kernel():
    assert best_kernel(CPU).name == f"native {INSTRUCTION_SETS[0]}"


def test_the_native_kernel_lets_other_threads_run():
    """The other thread can see a buffer half written only if the kernel has let go of the lock."""
    cache = torch.ones(1, 1, 64 << 20, dtype=torch.uint8)
    layout, buffer = Layout.dense([cache]), torch.zeros(64 << 20, dtype=torch.uint8)
    view, seen = memoryview(buffer.numpy()), threading.Event()

    def gather():
        for value in range(2, 200):
            cache.fill_(value)
            NativeKernel(threads=1).gather(layout, layout.by_block_table([0], Place(0, 1)), buffer)
            if seen.is_set():
                break

    thread = threading.Thread(target=gather)
    thread.start()
    while thread.is_alive():
        if len(set(view[:: 16 << 20].tobytes())) > 1:  # One call, under the lock.
            seen.set()
    assert seen.is_set()


def test_batches_that_share_a_table_arrive():
    cache = noise(3 * 6 * 4 * 48, Random(0)).view(3, 6, 4, 48).to(DEVICE)
    whole = Layout.dense(list(cache))
    slices = [(cache, [5, 0, 3]), (cache[1:2], [2]), (cache[:2], [1, 4])]
    batches = []
    for planes, blocks in slices:
        layout = whole.sibling(list(planes))
        runs = layout.by_block_table(blocks, Place(0, 4 * len(blocks)))
        batches.append(KernelBatch(layout, runs, torch.zeros_like(planes[:, blocks]).flatten()))
    for launch in TritonKernel().prepare(batches, False):
        launch()
    for (planes, blocks), batch in zip(slices, batches, strict=True):
        assert torch.equal(batch.buffer, planes[:, blocks].flatten())


def test_vllms_monitor_of_compilations_hears_of_all_kernels_but_ucms(monkeypatch):
    heard = []
    settings = triton.knobs.runtime
    monkeypatch.setattr(settings, "jit_post_compile_hook", lambda fn, **_: heard.append(fn.module))
    test_batches_that_share_a_table_arrive()
    for module in (triton_move.__name__, "vllm.some_kernel"):
        settings.jit_post_compile_hook(fn=SimpleNamespace(module=module), key="")
    assert heard == ["vllm.some_kernel"]
