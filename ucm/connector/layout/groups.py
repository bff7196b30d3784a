"""The shape of a cache group's chunks for the whole model, merged from each rank's slice."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Unsupported(ValueError):
    """UCM cannot serve this engine. The message names what is in the way."""


class Layer(NamedTuple):
    """The shape of one layer's cache. All of its fields go into the keys."""

    name: str
    heads: int  # The heads of all ranks together, with replicas counted once.
    width: int  # The bytes in one row of one head.
    dtype: str
    # This starts with "plain" if a row is one token's KV, and with "packed" if the backend arranges
    # its pages in another way. The rest names whatever else decides the bytes of a row.
    encoding: str


@dataclass(frozen=True)
class Group:
    """The shape of one of vLLM's KV cache groups.

    A group without layers is *skipped*: it has no chunks, and only keeps vLLM's numbering intact.
    """

    block_tokens: int
    block_rows: int  # A block has this many rows in each head. Mostly a row is one token.
    layers: tuple[Layer, ...]

    @cached_property
    def plain(self) -> bool:
        """Whether every row is one token's KV, so that chunks do not depend on the block size."""
        return all(layer.encoding.startswith("plain") for layer in self.layers)

    @property
    def encoding(self) -> str:
        if not self.layers:
            return "skipped"
        return "plain" if self.plain else "packed"

    @cached_property
    def row_bytes(self) -> int:
        """The bytes in one row of all heads of all layers."""
        return sum(layer.heads * layer.width for layer in self.layers)

    def rows(self, tokens: int) -> int:
        return tokens * self.block_rows // self.block_tokens

    def identity(self) -> object:
        """Return what this group contributes to the keys."""
        return self.layers if self.plain else (self.block_tokens, self.block_rows, self.layers)

    def description(self) -> dict[str, object]:
        """Return the fields that describe this group in a chunk's header."""
        return {
            "encoding": self.encoding,
            "layers": len(self.layers),
            "row_bytes": self.row_bytes,
            "kinds": sorted({layer[1:] for layer in self.layers})[:8],
        }


class Rank(NamedTuple):
    """A worker's place in its engine."""

    number: int  # The rank within its tensor-parallel group.
    size: int  # The size of that group.
    stage: int = 0  # The pipeline stage.
    pcp: int = 0  # The rank for prefill context parallelism.
    dcp: int = 0  # The rank for decode context parallelism.
    host: str = ""  # Ranks with the same value use the same store.


@dataclass(frozen=True)
class RankLayout:
    """What a worker reports about its KV cache at start-up."""

    kernel: str  # The name of the way in which it moves bytes.
    groups: tuple[Group, ...]  # Each group has only the layers of this rank's pipeline stage.
    rank: Rank
    heads: dict[str, range]  # For each layer, the heads that this rank holds.


def merge(ranks: Sequence[RankLayout]) -> tuple[Group, ...]:
    """Combine the ranks' groups into those of the whole model. Raises if the ranks disagree."""
    groups = []
    for by_rank in zip(*(rank.groups for rank in ranks), strict=True):
        shapes = {(group.block_tokens, group.block_rows) for group in by_rank if group.layers}
        shapes = shapes or {(by_rank[0].block_tokens, 0)}
        layers = {layer for group in by_rank for layer in group.layers}
        if len(shapes) != 1 or len({layer.name for layer in layers}) != len(layers):
            raise Unsupported("the ranks lay out one cache group in different ways")
        groups.append(Group(*shapes.pop(), tuple(sorted(layers, key=_in_model_order))))
    return tuple(groups)


def _in_model_order(layer: Layer) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), layer.name)
