"""The Triton kernel. Each of its programs moves one run of one plane."""

# Triton's decorator and its tensors have no types that mypy can read.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from ucm.kernels.layout import OFFSET, KernelBatch, Layout, Table

TILE_BYTES = 8192  # This keeps four 16-byte loads in flight for each of a program's 128 threads.


@triton.jit(do_not_specialize=["start", "num_planes"])
def move(
    tables,
    start,
    num_planes,
    TO_CACHE: tl.constexpr,
    WORD: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
):
    tables += start
    pair = tl.program_id(0)
    # Neighbouring pairs take neighbouring planes, which are neighbours in many caches too.
    plane = tables + (pair % num_planes) * 5
    run = tables + num_planes * 5 + (pair // num_planes) * 6

    # These offsets follow the fields of the two tables in layout.py.
    address = tl.load(plane)
    block_stride = tl.load(plane + 1)
    column = tl.load(plane + 4)
    row_stride = tl.multiple_of(tl.load(plane + 2), WORD)
    width = tl.multiple_of(tl.load(plane + 3), WORD)
    block = tl.load(run)
    row = tl.load(run + 1)
    count = tl.load(run + 2)
    chunk = tl.load(run + 3)
    chunk_rows = tl.load(run + 4)
    position = tl.load(run + 5)

    cache = (address + block * block_stride + row * row_stride).to(tl.pointer_type(tl.uint8))
    buffer = (chunk + column * chunk_rows + position * width).to(tl.pointer_type(tl.uint8))
    cache = tl.multiple_of(cache, WORD)
    buffer = tl.multiple_of(buffer, WORD)

    tiles_across = tl.cdiv(width, TILE_WIDTH)
    tiles = tl.cdiv(count, TILE_ROWS) * tiles_across
    tile = tl.zeros_like(tiles)
    while tile < tiles:
        rows = (tile // tiles_across * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
        across = (tile % tiles_across * TILE_WIDTH + tl.arange(0, TILE_WIDTH))[None, :]
        inside = (rows < count) & (across < width)
        in_cache = cache + rows * row_stride + across
        in_buffer = buffer + rows * width + across
        if TO_CACHE:
            tl.store(in_cache, tl.load(in_buffer, mask=inside), mask=inside)
        else:
            tl.store(in_buffer, tl.load(in_cache, mask=inside), mask=inside)
        tile += 1


def tile_shape(layout: Layout) -> tuple[int, int]:
    """Return a tile's rows and width. They depend only on the layout, so no batch recompiles."""
    width = min(triton.next_power_of_2(layout.widest), TILE_BYTES)
    return min(TILE_BYTES // width, triton.next_power_of_2(layout.block_rows)), width


def prepare(batches: Sequence[KernelBatch], to_cache: bool) -> list[Callable[[], None]]:
    """Upload the tables of all batches at once, and return a function that launches each."""
    _compile_unreported()
    by_batch = []
    for layout, runs, buffer in batches:
        runs = runs.copy()
        runs[:, OFFSET] += buffer.data_ptr()
        # The planes travel with every transfer: a table left on the device would not survive a
        # sleep.
        by_batch.append(np.concatenate([layout.table.ravel(), runs.ravel()]))
    tables = upload(np.concatenate(by_batch), batches[0].layout.device)

    def launch(batch: KernelBatch, start: int) -> None:
        layout, runs, buffer = batch
        planes = len(layout.planes)
        word = layout.word_size(runs, buffer)
        move[(len(runs) * planes,)](tables, start, planes, to_cache, word, *tile_shape(layout))

    starts = accumulate(map(len, by_batch), initial=0)
    return [partial(launch, batch, start) for batch, start in zip(batches, starts, strict=False)]


def upload(table: Table, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":  # Triton's interpreter runs on host memory.
        return torch.from_numpy(table)
    return torch.from_numpy(table).pin_memory().to(device, non_blocking=True)


def _compile_unreported() -> None:
    """Hide this kernel from Triton's reports of compilations.

    vLLM warns of any kernel that Triton compiles after the model's warm-up, or even raises, and UCM
    starts only after that warm-up.
    """
    settings = getattr(getattr(triton, "knobs", None), "runtime", None)
    report = getattr(settings, "jit_post_compile_hook", None)
    if settings and report and getattr(report, "func", None) is not _report_others:
        settings.jit_post_compile_hook = partial(_report_others, report)


def _report_others(report: Callable[..., object], **compiled: Any) -> object:
    return None if compiled["fn"].module == __name__ else report(**compiled)
