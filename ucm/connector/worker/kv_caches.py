"""Reads a worker's KV cache tensors and specs as planes. It never guesses at a layout."""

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

# These keep each token of each head as one row, unless the cache's spec reshapes it.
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
# These keep a head's bytes within that head's part of the page. Others are cut by rank alone.
HEAD_WISE_BACKENDS = PLAIN_BACKENDS | {"CPU_ATTN", "FlashAttentionImpl", "TorchSDPABackendImpl"}
# Variables that can repack a page and leave its shape as it was.
_SWITCHES = re.compile("VLLM_(ASCEND|ROCM|SSM|V1_USE_PREFILL).*")


class _Cache(NamedTuple):
    layer: Layer
    pages: torch.Tensor  # uint8, [kernel block, head, row, byte]
    first_head: int  # Of this rank, among all of the layer's.


@dataclass
class Planes:
    """One cache group on one rank."""

    load: Layout
    save: Layout | None  # Replicas split a save; there may be too few planes to go round.
    split: int  # Kernel blocks per block of vLLM's manager.

    def runs(self, moves: Sequence[Move]) -> Table:
        """One table for all of them, with a run for each block. The model's thread builds it, so it
        does without numpy's arithmetic, which gives up the interpreter lock."""
        split, block_rows = self.split, self.load.block_rows
        table = array("q")
        for _, offset, chunk_rows, position, count_rows, blocks in moves:
            if split > 1:
                blocks = [block * split + part for block in blocks for part in range(split)]
            whole, tail = divmod(count_rows, block_rows)
            counts = [block_rows] * whole + [tail] * bool(tail)
            positions = range(position, position + count_rows, block_rows)
            # The worker has chosen this host's part of the chunk, so the offset is a number.
            place = (repeat(cast(int, offset)), repeat(chunk_rows), positions)
            runs = zip(blocks, repeat(0), counts, *place, strict=False)
            table.extend(chain.from_iterable(runs))
            if len(blocks) < len(counts):
                raise IndexError("a move has fewer blocks than its rows need")
        return np.frombuffer(table, dtype=np.int64).reshape(-1, RUN_COLUMNS)


def find_rank(config: "VllmConfig") -> Rank:
    if config.parallel_config.world_size == 1:
        return Rank(0, 1, host=host.identity())
    tensor, stage = parallel_state.get_tp_group(), parallel_state.get_pp_group().rank_in_group
    pcp = parallel_state.get_pcp_group().rank_in_group if compat.flag(config, "pcp") > 1 else 0
    dcp = parallel_state.get_dcp_group().rank_in_group if compat.flag(config, "dcp") > 1 else 0
    return Rank(tensor.rank_in_group, tensor.world_size, stage, pcp, dcp, host.identity())


class KVCaches:
    def __init__(
        self,
        config: "VllmConfig",
        kv_cache_config: "KVCacheConfig",
        tensors: Mapping[str, object],
        rank: Rank,
    ):
        self._config, self.rank = config, rank
        self._blocks = kv_cache_config.num_blocks
        self.device = torch.device("cpu")
        self._groups: list[list[_Cache]] = []
        shapes = []
        for group in compat.cache_groups(config, kv_cache_config):
            layers = group.specs.items() if group.cached else ()
            read = (self._read(name, spec, tensors[name], group.dcp) for name, spec in layers)
            caches = list(chain.from_iterable(read))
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
        """Those of this rank's planes in a group that a chunk with these `columns` has. `turns` are
        from `save_turns`."""
        by_turn: dict[tuple[int, int], list[Plane]] = {}
        for layer, pages, first in self._groups[index]:
            by_turn.setdefault(turns[layer.name], []).extend(
                Plane(pages[:, head - first], columns[layer.name, head])
                for head in self.heads[layer.name]
                if (layer.name, head) in columns
            )
        loaded, saved = [], []
        for (turn, replicas), planes in by_turn.items():
            planes.sort(key=lambda plane: plane.column)
            loaded += planes
            saved += planes[len(planes) * turn // replicas : len(planes) * (turn + 1) // replicas]
        if not loaded:
            return None
        split = self._split(self._groups[index][0])
        return Planes(Layout(loaded), Layout(saved) if saved else None, split)

    def layers_by_address(self, index: int) -> dict[int, Layer]:
        """The layer of each of a group's planes."""
        caches = self._groups[index]
        return {head.data_ptr(): layer for layer, pages, _ in caches for head in pages.unbind(1)}

    def _split(self, cache: _Cache) -> int:
        return int(len(cache.pages) // self._blocks)

    def _read(self, name: str, spec: "KVCacheSpec", cache: object, dcp: int) -> Iterator[_Cache]:
        backend = compat.backend_of(self._config, name)
        parts = read_pages(name, spec, cache, backend, self._blocks)
        known = backend.is_vllms and hasattr(spec, "num_kv_heads")
        head_wise = known and backend.name in HEAD_WISE_BACKENDS
        head_wise &= getattr(spec, "num_head_slots", None) is None
        joint = compat.has_joint_rows(spec)
        head_wise &= joint or not _has_scales(spec)  # Older specs do not say where those lie.
        replicas = self._replicas(spec)
        share, shares = self._share(replicas, dcp)
        dtype = compat.dtype_of(spec)
        for number, pages in enumerate(parts):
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
            part = f"{name} {number}" if len(parts) > 1 else name
            yield _Cache(Layer(part, heads * shares, width, dtype, encoding), pages, heads * share)

    def _share(self, replicas: int, dcp: int) -> tuple[int, int]:
        """Which of the different shares of a layer this rank holds, and how many there are. So many
        neighbouring ranks hold the same heads. The tokens of each DCP rank count as other heads."""
        rank, pcp = self.rank, max(compat.flag(self._config, "pcp"), 1)
        # vLLM's DCP groups run along the PCP ranks first, and then along the tensor-parallel ones.
        places = enumerate(product(range(rank.size), range(pcp)))
        shares = sorted({(at % dcp, number // replicas) for at, (number, _) in places})
        if (own := (rank.dcp % dcp, rank.number // replicas)) not in shares:
            raise Unsupported(
                "UCM does not know how this vLLM groups ranks for context parallelism"
            )
        return shares.index(own), len(shares)

    def _replicas(self, spec: "KVCacheSpec") -> int:
        """When in doubt 1, which is always right and stores replicas once per rank."""
        size = self.rank.size
        if not hasattr(spec, "num_kv_heads"):  # Recurrent state.
            return size if getattr(spec, "tp_replicated", False) else 1
        shards = compat.tp_shards(spec)
        # A compressed cache is an indexer's, whose heads are not the model's.
        one_head = spec.num_kv_heads == 1 and getattr(spec, "tokens_per_state", 1) <= 1
        if shards is None and one_head and self._heads_are_uniform():
            shards = self._config.model_config.get_total_num_kv_heads()
        return int(size // shards) if shards and size % shards == 0 else 1

    def _heads_are_uniform(self) -> bool:
        """Whether the model's one count of KV heads holds for every layer."""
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
    """Within a page."""
    mode = getattr(spec, "kv_quant_mode", None)
    return mode is not None and mode.name not in ("NONE", "FP8_PER_TENSOR")


def _as_one_row(cache: _Cache) -> _Cache:
    """Layers whose pages hold different numbers of rows still move together, as whole pages."""
    layer, pages, first_head = cache
    blocks, heads, rows, width = pages.shape
    if min(heads, rows) > 1 and pages.stride()[1:3] == (width, heads * width):
        # Within a page the heads alternate, so this rank's count as one.
        pages = pages.transpose(1, 2).view(blocks, 1, rows, heads * width)
        layer = layer._replace(heads=layer.heads // heads, encoding=f"{layer.encoding} x{heads}")
        heads, width = 1, heads * width
    if rows > 1 and pages.stride(2) != width:
        raise Unsupported(f"UCM does not know the layout of the KV cache of {layer.name}")
    layer = layer._replace(width=rows * width, encoding=f"packed pages, {layer.encoding}")
    return _Cache(layer, pages.view(blocks, heads, 1, rows * width), first_head)


def _switches(config: "VllmConfig") -> str:
    """A plugin keeps its own, such as Ascend's `enable_kv_nz`, in `additional_config`."""
    variables = {name: value for name, value in os.environ.items() if _SWITCHES.fullmatch(name)}
    switches = canonical([variables, config.additional_config])
    return hashlib.sha256(switches.encode()).hexdigest()[:16]


def _hardware(device: torch.device) -> str:
    if device.type == "cpu":
        amx = " AMX" if torch.cpu._is_amx_tile_supported() else ""
        return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}{amx}"
    return str(torch.get_device_module(device.type).get_device_name(device))
