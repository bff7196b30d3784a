"""Where decode context parallelism puts each token, by vLLM's own kernel, interpreted."""

from functools import cache
from types import FunctionType
from unittest.mock import patch

import torch


@cache
def dcp_rows(ranks, interleave, block, rank):
    """Return, for each token of one of the manager's blocks, its row on this rank, or -1."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
    from vllm.v1.worker.gpu import block_table

    # On a CPU vLLM has bound the kernel to a placeholder for Triton.
    kernel = block_table._compute_slot_mappings_kernel
    code = getattr(kernel, "fn", kernel).__code__
    kernel = FunctionType(code, {"tl": tl, "_load_ptr": lambda table, dtype: table})
    kernel.__annotations__ = {name: tl.constexpr for name in code.co_varnames if name.isupper()}
    tokens = ranks * block
    tensor = torch.tensor
    rows = torch.empty(tokens, dtype=torch.int64)
    arguments = dict(  # noqa: C408
        max_num_tokens=tokens,
        idx_mapping=tensor([0]),
        query_start_loc=tensor([0, tokens]),
        pos=torch.arange(tokens),
        block_table_ptrs=tensor([0]),  # The table itself, whose one block has the number 0.
        block_table_strides=tensor([1]),
        block_sizes=tensor([block]),
        slot_mapping_enabled=tensor([True]),
        dcp_sharded=tensor([True]),
        slot_mappings_ptr=rows,
        slot_mappings_stride=tokens,
        cp_rank=rank,
        CP_SIZE=ranks,
        CP_INTERLEAVE=interleave,
        PAD_ID=-1,
        TRITON_BLOCK_SIZE=256,
    )

    def load(builder, pointers, mask, *others, load=InterpreterBuilder.create_masked_load):
        """The interpreter gives a comparison of two scalars the type of its operands."""
        return load(builder, pointers, TensorHandle(mask.data != 0, tl.int1), *others)

    with patch.object(InterpreterBuilder, "create_masked_load", load):
        InterpretedFunction(kernel)[1, 2](**arguments)
    return rows.numpy()
