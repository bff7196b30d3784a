"""Views a layer's cache, in any model runner's form, as bytes shaped [block, head, row, byte]."""

from typing import TYPE_CHECKING, cast

import torch

from ucm.connector import compat
from ucm.connector.layout.groups import Unsupported

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec

# This backend's cache is shaped [K or V, block, rest], and `rest` is ordered head by head.
_FLAT_BACKEND = "TorchSDPABackendImpl"


def read_pages(
    name: str, spec: "KVCacheSpec", cache: object, backend: compat.Backend, blocks: int
) -> list[torch.Tensor]:
    """Return a view of each tensor of a layer's cache, such as K and V, or raise Unsupported.

    `cache` is what the model runner has registered for the layer `name`. `blocks` is the number of
    blocks in vLLM's KV cache manager. The views have the attention kernel's blocks, of which a
    whole number make up each of the manager's.
    """
    if (
        compat.has_joint_rows(spec)
        and isinstance(cache, torch.Tensor)
        and _is_joint(cache, spec, blocks)
    ):
        return [cache.view(torch.uint8)]
    if not (compat.has_joint_rows(spec) and backend.is_vllms) and hasattr(spec, "num_kv_heads"):
        spec = cast("AttentionSpec", spec)
        views = [_by_head(tensor, spec, backend) for tensor in _tensors(cache, backend)]
        if views and all(view is not None and _fits(view, spec, backend, blocks) for view in views):
            pages = [v[: blocks * spec.block_size // v.shape[2]] for v in views if v is not None]
            # Fewer bytes than expected would mean that the runner has kept a tensor back. There may
            # be more, because a plugin may add an indexer's cache.
            expected = getattr(spec, "real_page_size_bytes", spec.page_size_bytes)
            if expected <= sum(page.nbytes for page in pages) / blocks <= 1.5 * expected:
                return [page.view(torch.uint8) for page in pages]
    raise Unsupported(f"UCM does not know the layout of the KV cache of {name} ({backend.name})")


def _is_joint(cache: torch.Tensor, spec: "KVCacheSpec", blocks: int) -> bool:
    """Return whether the cache is one tensor, shaped [block, head, row, K and V]."""
    if cache.dim() != 4 or cache.stride(3) != 1:
        return False
    kernel_blocks, heads, rows, width = cache.view(torch.uint8).shape
    split, rest = divmod(kernel_blocks, blocks)
    expected = (spec.num_heads, spec.num_states, spec.state_content_size_bytes)
    return not rest and (heads, split * rows, width) == expected


def _tensors(cache: object, backend: compat.Backend) -> list[object]:
    """Split a cache into its tensors, such as K and V."""
    if isinstance(cache, tuple | list):
        return [tensor for tensor in cache if tensor is not None]
    if isinstance(cache, torch.Tensor) and (cache.dim() == 5 or backend.name == _FLAT_BACKEND):
        # The axis of K and V comes just before or just after that of the blocks. With exactly two
        # blocks the axes cannot be told apart, so the layout counts as unknown.
        axes = [axis for axis in (0, 1) if cache.shape[axis] == 2]
        return list(cache.unbind(axes[0])) if len(axes) == 1 else []
    return [cache]


def _by_head(tensor: object, spec: "AttentionSpec", backend: compat.Backend) -> torch.Tensor | None:
    """View a tensor as [block, head, row, element], or return None if its shape is unknown."""
    if not isinstance(tensor, torch.Tensor) or tensor.stride(-1) != 1:
        return None
    if backend.name == _FLAT_BACKEND:
        return tensor.view(len(tensor), spec.num_kv_heads, spec.block_size, -1)
    if tensor.dim() == 3:
        return tensor.unsqueeze(1)
    if tensor.dim() == 4 and tensor.shape[2] == spec.num_kv_heads and backend.name != "CPU_ATTN":
        return tensor.transpose(1, 2)
    return tensor if tensor.dim() == 4 and tensor.shape[1] == spec.num_kv_heads else None


def _fits(view: torch.Tensor, spec: "AttentionSpec", backend: compat.Backend, blocks: int) -> bool:
    """Return whether the view's kernel blocks add up to the manager's `blocks`."""
    split, rest = divmod(spec.block_size, view.shape[2])
    spare = len(view) - blocks * split  # A plugin's rank may allocate more than all agreed on.
    return not rest and (spare == 0 or (spare > 0 and not backend.is_vllms))
