"""UCM's rows against the slots that vLLM's own block tables give the same tokens."""

import inspect

import numpy as np
import pytest
import torch
from vllm.platforms import current_platform
from vllm.v1.worker.block_table import MultiGroupBlockTable

from tests.sim.engine import Shape
from tests.sim.versions import MINOR, PATCH
from ucm.connector.metadata import Move
from ucm.kernels import layout

TOKENS = 75
SPLITS = [1, 2] if (MINOR, PATCH) >= (11, 1) else [1]  # Kernel blocks per block.


def vllms_slots(tables, sizes, split):
    """Return each group's slots. In 0.9.1 a table holds plain tensors, later a CpuGpuBuffer."""
    # From 0.32 on, the runner splits the blocks before they reach the table.
    given = sizes if MINOR < 32 else [size // split for size in sizes]
    if MINOR >= 32:
        tables = [[b * split + part for b in blocks for part in range(split)] for blocks in tables]
    values = {"max_num_reqs": 2, "max_model_len": 400, "max_num_batched_tokens": TOKENS}
    values |= {"pin_memory": False, "device": torch.device("cpu"), "block_sizes": given}
    values |= {"kernel_block_sizes": [size // split for size in sizes]}
    values |= {"max_num_blocks": [64] * len(sizes)}
    names = inspect.signature(MultiGroupBlockTable).parameters
    table = MultiGroupBlockTable(**{name: value for name, value in values.items() if name in names})
    table.add_row(tuple(tables), 0)
    positions = np.arange(TOKENS)
    if MINOR < 11:  # Its runner does this sum itself.
        rows = [each.get_numpy_array()[0] for each in table.block_tables]
        return [r[positions // s] * s + positions % s for r, s in zip(rows, sizes, strict=True)]
    if MINOR < 22:
        table.compute_slot_mapping(np.zeros(TOKENS, int), positions)
        return [each.slot_mapping.np[:TOKENS] for each in table.block_tables]
    if MINOR < 32:
        from vllm.v1.worker.cpu_model_runner import CPUModelRunner

        CPUModelRunner._postprocess_triton(None)  # This swaps Triton's kernel for the CPU's.
    else:
        current_platform.register_triton_kernel_overrides()
    table.commit_block_table(1)
    table.compute_slot_mapping(1, torch.tensor([0, TOKENS]).int(), torch.from_numpy(positions))
    return [each.slot_mapping.gpu[:TOKENS].numpy() for each in table.block_tables]


def ucms_slots(planes, blocks):
    runs = planes.runs([Move(0, 0, TOKENS, 0, TOKENS, blocks)])
    slots = np.full(TOKENS, -1)
    for run in runs:
        first, position = run[layout.BLOCK] * planes.load.block_rows, run[layout.POSITION]
        rows = np.arange(run[layout.COUNT])
        slots[position + rows] = first + run[layout.ROW] + rows
    return slots.tolist()


def planes_of(sim, block, split):
    sim.start(Shape(block=block, split=split))
    sim.settle()
    (planes,) = sim.engine.workers[0].connector._worker._planes.values()
    return planes


@pytest.mark.parametrize("split", SPLITS)
def test_each_token_has_the_same_slot_in_every_group(sim, split):
    sizes, tables = [16, 32], [[7, 3, 11, 1, 4], [9, 2, 6]]
    expected = vllms_slots(tables, sizes, split)
    for size, blocks, slots in zip(sizes, tables, expected, strict=True):
        assert ucms_slots(planes_of(sim, size, split), blocks) == slots.tolist()
