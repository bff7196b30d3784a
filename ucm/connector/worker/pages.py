"""Reads whatever a model runner calls a layer's cache as bytes, shaped [block, head, row, byte]."""

from typing import TYPE_CHECKING, cast

import torch

from ucm.connector import compat
from ucm.connector.layout.groups import Unsupported

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec

_FLAT_BACKEND = "TorchSDPABackendImpl"  # [K or V, block, everything], head by head.


def read_pages(
    name: str, spec: "KVCacheSpec", cache: object, backend: compat.Backend, blocks: int
) -> list[torch.Tensor]:
    """One view for each part of the cache, such as K and V. Its blocks are the kernel's: a whole
    number of them make up each of the manager's `blocks`."""
    if (
        compat.has_joint_rows(spec)
        and isinstance(cache, torch.Tensor)
        and _is_joint(cache, spec, blocks)
    ):
        return [cache.view(torch.uint8)]
    if not (compat.has_joint_rows(spec) and backend.is_vllms) and hasattr(spec, "num_kv_heads"):
        spec = cast("AttentionSpec", spec)
        parts = [_by_head(part, spec, backend) for part in _parts(cache, backend)]
        if parts and all(part is not None and _fits(part, spec, backend, blocks) for part in parts):
            pages = [p[: blocks * spec.block_size // p.shape[2]] for p in parts if p is not None]
            # Less would mean a part that was not handed over. A plugin may add an indexer's.
            expected = getattr(spec, "real_page_size_bytes", spec.page_size_bytes)
            if expected <= sum(page.nbytes for page in pages) / blocks <= 1.5 * expected:
                return [page.view(torch.uint8) for page in pages]
    raise Unsupported(f"UCM does not know the layout of the KV cache of {name} ({backend.name})")


def _is_joint(cache: torch.Tensor, spec: "KVCacheSpec", blocks: int) -> bool:
    if cache.dim() != 4 or cache.stride(3) != 1:
        return False
    kernel_blocks, heads, rows, width = cache.view(torch.uint8).shape
    split, rest = divmod(kernel_blocks, blocks)
    expected = (spec.num_heads, spec.num_states, spec.state_content_size_bytes)
    return not rest and (heads, split * rows, width) == expected


def _parts(cache: object, backend: compat.Backend) -> list[object]:
    if isinstance(cache, tuple | list):
        return [part for part in cache if part is not None]
    if isinstance(cache, torch.Tensor) and (cache.dim() == 5 or backend.name == _FLAT_BACKEND):
        # K and V lie on either side of the block's axis. With two blocks, nobody can tell which.
        axes = [axis for axis in (0, 1) if cache.shape[axis] == 2]
        return list(cache.unbind(axes[0])) if len(axes) == 1 else []
    return [cache]


def _by_head(part: object, spec: "AttentionSpec", backend: compat.Backend) -> torch.Tensor | None:
    if not isinstance(part, torch.Tensor) or part.stride(-1) != 1:
        return None
    if backend.name == _FLAT_BACKEND:
        return part.view(len(part), spec.num_kv_heads, spec.block_size, -1)
    if part.dim() == 3:
        return part.unsqueeze(1)
    if part.dim() == 4 and part.shape[2] == spec.num_kv_heads and backend.name != "CPU_ATTN":
        return part.transpose(1, 2)
    return part if part.dim() == 4 and part.shape[1] == spec.num_kv_heads else None


def _fits(part: torch.Tensor, spec: "AttentionSpec", backend: compat.Backend, blocks: int) -> bool:
    split, rest = divmod(spec.block_size, part.shape[2])
    spare = len(part) - blocks * split  # A plugin's rank may allocate more than all agreed on.
    return not rest and (spare == 0 or (spare > 0 and not backend.is_vllms))
