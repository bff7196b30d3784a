"""Presents a worker's KV cache as planes, each of which is one head of one layer.

It raises Unsupported for a layout that it does not know, and never guesses.
"""

import hashlib
import os
import platform
import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, product, repeat
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import torch
from vllm.distributed import parallel_state

from ucm.connector import compat
from ucm.connector.keys.identity import canonical
from ucm.connector.layout.groups import Group, Layer, Rank, Unsupported
from ucm.connector.metadata import Move
from ucm.connector.worker.pages import read_pages
from ucm.kernels.layout import RUN_COLUMNS, Layout, Plane, Table
from ucm.store import host

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

# These backends keep each token of each head as one row, unless the cache's spec reshapes it.
PLAIN_BACKENDS = {
    "AMX_MLA",
    "CPU_MLA",
    "CUTLASS_MLA",
    "FLASH_ATTN",
    "FLASH_ATTN_MLA",
    "FLASHINFER",
    "FLASHINFER_MLA",
    "FLASHMLA",
    "FLEX_ATTENTION",
    "ROCM_AITER_UNIFIED_ATTN",
    "TRITON_ATTN",
    "TRITON_MLA",
}
# These backends keep each head's bytes apart within a page. With any other backend, a page can be
# divided only by rank.
HEAD_WISE_BACKENDS = PLAIN_BACKENDS | {"CPU_ATTN", "FlashAttentionImpl", "TorchSDPABackendImpl"}
# These environment variables can repack a page without changing its shape.
_SWITCHES = re.compile("VLLM_(ASCEND|ROCM|SSM|V1_USE_PREFILL).*")


class _Cache(NamedTuple):
    """One layer's cache on this rank, or one of its tensors if K and V are kept apart."""

    layer: Layer
    pages: torch.Tensor  # This is uint8, shaped [kernel block, head, row, byte].
    first_head: int  # The index of this rank's first head among all heads of the layer.


@dataclass
class Planes:
    """The planes that one rank loads and saves for one cache group."""

    load: Layout
    # Ranks that hold the same heads divide a save among them. This is None if no plane is left for
    # this rank.
    save: Layout | None
    split: int  # Each block of vLLM's KV cache manager consists of this many kernel blocks.

    def runs(self, moves: Sequence[Move]) -> Table:
        """Return one table of runs for all moves, with a run for each kernel block.

        This runs on the model's thread, so it avoids numpy's arithmetic, which would give up the
        interpreter lock.
        """
        split = self.split
        block_rows = self.load.block_rows
        table = array("q")
        for _, offset, chunk_rows, position, count_rows, blocks in moves:
            if split > 1:
                blocks = [block * split + index for block in blocks for index in range(split)]
            whole, tail = divmod(count_rows, block_rows)
            counts = [block_rows] * whole
            if tail:
                counts.append(tail)
            positions = range(position, position + count_rows, block_rows)
            # The worker has chosen this host's part of the chunk, so the offset is a number.
            place = (repeat(cast(int, offset)), repeat(chunk_rows), positions)
            runs = zip(blocks, repeat(0), counts, *place, strict=False)
            table.extend(chain.from_iterable(runs))
            if len(blocks) < len(counts):
                raise IndexError("a move has fewer blocks than its rows need")
        return np.frombuffer(table, dtype=np.int64).reshape(-1, RUN_COLUMNS)


def find_rank(config: "VllmConfig") -> Rank:
    """Return the calling worker's place in its engine."""
    if config.parallel_config.world_size == 1:
        return Rank(0, 1, host=host.identity())
    tensor = parallel_state.get_tp_group()
    stage = parallel_state.get_pp_group().rank_in_group
    pcp = parallel_state.get_pcp_group().rank_in_group if compat.flag(config, "pcp") > 1 else 0
    dcp = parallel_state.get_dcp_group().rank_in_group if compat.flag(config, "dcp") > 1 else 0
    return Rank(tensor.rank_in_group, tensor.world_size, stage, pcp, dcp, host.identity())


class KVCaches:
    """One rank's KV cache. `tensors` is what vLLM registers: each layer's cache by its name."""

    def __init__(
        self,
        config: "VllmConfig",
        kv_cache_config: "KVCacheConfig",
        tensors: Mapping[str, object],
        rank: Rank,
    ):
        self._config = config
        self.rank = rank
        self._blocks = kv_cache_config.num_blocks
        self.device = torch.device("cpu")
        self._groups: list[list[_Cache]] = []
        shapes = []
        for group in compat.cache_groups(config, kv_cache_config):
            caches: list[_Cache] = []
            if group.cached:
                for name, spec in group.specs.items():
                    caches += self._read(name, spec, tensors[name], group.dcp)
            if group.mixes_rows or len({cache.pages.shape[2] for cache in caches}) > 1:
                caches = [_as_one_row(cache) for cache in caches]
            if len({len(cache.pages) for cache in caches}) > 1:
                raise Unsupported("UCM does not support several kernel block sizes in one group")
            rows = self._split(caches[0]) * caches[0].pages.shape[2] if caches else 0
            shapes.append(Group(group.block_tokens, rows, tuple(cache.layer for cache in caches)))
            self._groups.append(caches)
        self.shapes = tuple(shapes)
        self.heads = {
            layer.name: range(first, first + pages.shape[1])
            for layer, pages, first in chain.from_iterable(self._groups)
        }

    def planes(
        self,
        index: int,
        columns: Mapping[tuple[str, int], int],
        turns: Mapping[str, tuple[int, int]],
    ) -> Planes | None:
        """Return this rank's planes of group `index` that a part has, or None if there are none.

        `columns` comes from `Part.columns`, and `turns` from `save_turns`.
        """
        by_turn: dict[tuple[int, int], list[Plane]] = {}
        for layer, pages, first in self._groups[index]:
            by_turn.setdefault(turns[layer.name], []).extend(
                Plane(pages[:, head - first], columns[layer.name, head])
                for head in self.heads[layer.name]
                if (layer.name, head) in columns
            )
        loaded = []
        saved = []
        for (turn, replicas), planes in by_turn.items():
            planes.sort(key=lambda plane: plane.column)
            loaded += planes
            saved += planes[len(planes) * turn // replicas : len(planes) * (turn + 1) // replicas]
        if not loaded:
            return None
        split = self._split(self._groups[index][0])
        return Planes(Layout(loaded), Layout(saved) if saved else None, split)

    def layers_by_address(self, index: int) -> dict[int, Layer]:
        """Map the address of each plane of group `index` to its layer."""
        caches = self._groups[index]
        return {head.data_ptr(): layer for layer, pages, _ in caches for head in pages.unbind(1)}

    def _split(self, cache: _Cache) -> int:
        return int(len(cache.pages) // self._blocks)

    def _read(self, name: str, spec: "KVCacheSpec", cache: object, dcp: int) -> Iterator[_Cache]:
        """Yield a layer's cache, with an encoding that names all that decides its bytes."""
        backend = compat.backend_of(self._config, name)
        views = read_pages(name, spec, cache, backend, self._blocks)
        known = backend.is_vllms and hasattr(spec, "num_kv_heads")
        head_wise = known and backend.name in HEAD_WISE_BACKENDS
        head_wise &= getattr(spec, "num_head_slots", None) is None
        joint = compat.has_joint_rows(spec)
        head_wise &= joint or not _has_scales(spec)  # Older specs do not say where scales lie.
        replicas = self._replicas(spec)
        own_slice, slices = self._own_slice(replicas, dcp)
        dtype = compat.dtype_of(spec)
        for number, pages in enumerate(views):
            _, heads, rows, width = pages.shape
            self.device = pages.device
            if head_wise and backend.name in PLAIN_BACKENDS and _has_token_rows(spec):
                encoding = f"plain {backend.name}"
            else:
                by_head = heads == 1 or pages.stride(1) > pages.stride(2)
                order = "HN" if by_head or (head_wise and not joint) else "NH"
                encoding = f"packed {backend.name} {_hardware(self.device)} {rows} {order}"
                if not head_wise:
                    encoding += f" /{self.rank.size // replicas} {_switches(self._config)}"
            if dcp > 1:  # A row is no longer a token, so a hit must end with a block.
                interleave = compat.flag(self._config, "dcp interleave")
                encoding = f"packed over {dcp} ranks in runs of {interleave}, {encoding}"
            layer_name = f"{name} {number}" if len(views) > 1 else name
            layer = Layer(layer_name, heads * slices, width, dtype, encoding)
            yield _Cache(layer, pages, heads * own_slice)

    def _own_slice(self, replicas: int, dcp: int) -> tuple[int, int]:
        """Return the index of this rank's slice of a layer, and the number of different slices.

        `replicas` neighbouring ranks hold the same heads. Decode context parallelism spreads the
        tokens over `dcp` ranks, and the tokens of each of those count as heads of their own.
        """
        rank = self.rank
        pcp = max(compat.flag(self._config, "pcp"), 1)
        # vLLM's DCP groups run along the PCP ranks first, and then along the tensor-parallel ones.
        places = enumerate(product(range(rank.size), range(pcp)))
        slices = sorted({(at % dcp, number // replicas) for at, (number, _) in places})
        own = (rank.dcp % dcp, rank.number // replicas)
        if own not in slices:
            raise Unsupported(
                "UCM does not know how this vLLM groups ranks for context parallelism"
            )
        return slices.index(own), len(slices)

    def _replicas(self, spec: "KVCacheSpec") -> int:
        """Return how many tensor-parallel ranks hold the same heads of this layer.

        Where that is uncertain it returns 1, which is always correct but stores every replica.
        """
        size = self.rank.size
        if not hasattr(spec, "num_kv_heads"):  # The layer holds recurrent state.
            return size if getattr(spec, "tp_replicated", False) else 1
        shards = compat.tp_shards(spec)
        # A compressed cache is an indexer's, whose heads are not the model's.
        one_head = spec.num_kv_heads == 1 and getattr(spec, "tokens_per_state", 1) <= 1
        if shards is None and one_head and self._heads_are_uniform():
            shards = self._config.model_config.get_total_num_kv_heads()
        return int(size // shards) if shards and size % shards == 0 else 1

    def _heads_are_uniform(self) -> bool:
        """Return whether the model's one count of KV heads holds for every layer."""
        settings = self._config.model_config.hf_text_config.to_dict()
        words = ("kv_head", "key_value_head", "head_kv", "per_layer", "block_configs")
        counts = [v for k, v in settings.items() if v is not None and any(w in k for w in words)]
        has_draft = compat.drafts(self._config).has_model
        return len(counts) <= 1 and all(isinstance(v, int) for v in counts) and not has_draft


def _has_token_rows(spec: "KVCacheSpec") -> bool:
    return bool(
        compat.has_joint_rows(spec)
        and getattr(spec, "state_content_bytes", 0) is None
        and getattr(spec, "tokens_per_state", 0) == 1
        and not _has_scales(spec)
    )


def _has_scales(spec: "KVCacheSpec") -> bool:
    """Return whether quantization scales are stored within the pages."""
    mode = getattr(spec, "kv_quant_mode", None)
    return mode is not None and mode.name not in ("NONE", "FP8_PER_TENSOR")


def _as_one_row(cache: _Cache) -> _Cache:
    """View each page as one row, so that layers with different numbers of rows move together."""
    layer, pages, first_head = cache
    blocks, heads, rows, width = pages.shape
    if min(heads, rows) > 1 and pages.stride()[1:3] == (width, heads * width):
        # Within a page the heads alternate, so all of this rank's heads count as one.
        pages = pages.transpose(1, 2).view(blocks, 1, rows, heads * width)
        layer = layer._replace(heads=layer.heads // heads, encoding=f"{layer.encoding} x{heads}")
        width *= heads
        heads = 1
    if rows > 1 and pages.stride(2) != width:
        raise Unsupported(f"UCM does not know the layout of the KV cache of {layer.name}")
    layer = layer._replace(width=rows * width, encoding=f"packed pages, {layer.encoding}")
    return _Cache(layer, pages.view(blocks, heads, 1, rows * width), first_head)


def _switches(config: "VllmConfig") -> str:
    """Return a digest of the switches that may repack a page.

    A plugin keeps its switches, such as Ascend's `enable_kv_nz`, in `additional_config`.
    """
    variables = {name: value for name, value in os.environ.items() if _SWITCHES.fullmatch(name)}
    switches = canonical([variables, config.additional_config])
    return hashlib.sha256(switches.encode()).hexdigest()[:16]


def _hardware(device: torch.device) -> str:
    if device.type == "cpu":
        amx = " AMX" if torch.cpu._is_amx_tile_supported() else ""
        return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}{amx}"
    return str(torch.get_device_module(device.type).get_device_name(device))
