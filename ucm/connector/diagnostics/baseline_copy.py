"""vLLM's own block copy, for `ucm bench kernels`."""

from collections.abc import Callable
from typing import Any


def block_copy() -> Callable[..., Any] | None:
    """It takes each layer's cache, the number of blocks, and pairs of a source and a target."""
    try:
        from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace
    except ImportError:  # No vLLM, or an old one.
        return None
    return copy_kv_cache_blocks_inplace
