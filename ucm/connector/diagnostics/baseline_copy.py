"""vLLM's own block copy, for `ucm bench kernels`."""

from collections.abc import Callable
from typing import Any


def block_copy() -> Callable[..., Any] | None:
    """Return vLLM's function that copies blocks within a cache, or None if there is none.

    The function takes each layer's cache, the number of blocks, and (source, target) pairs.
    """
    try:
        from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace
    except ImportError:  # vLLM is missing or old.
        return None
    return copy_kv_cache_blocks_inplace
