"""The shape of a cache group's chunks for the whole model, put together from each rank's share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Unsupported(ValueError):
    """UCM cannot serve this engine. The message names what is in the way."""


class Layer(NamedTuple):
    name: str
    heads: int  # On all ranks together, with replicas counted once.
    width: int  # Bytes in one row of one head.
    dtype: str
    encoding: str  # "plain" or "packed", then whatever else decides the bytes of a row.


@dataclass(frozen=True)
class Group:
    """One without layers is *skipped*: it keeps vLLM's number, and has no chunks."""

    block_tokens: int
    block_rows: int
    layers: tuple[Layer, ...]

    @cached_property
    def plain(self) -> bool:
        return all(layer.encoding.startswith("plain") for layer in self.layers)

    @property
    def encoding(self) -> str:
        return "skipped" if not self.layers else "plain" if self.plain else "packed"

    @cached_property
    def row_bytes(self) -> int:
        return sum(layer.heads * layer.width for layer in self.layers)

    def rows(self, tokens: int) -> int:
        return tokens * self.block_rows // self.block_tokens

    def identity(self) -> object:
        return self.layers if self.plain else (self.block_tokens, self.block_rows, self.layers)

    def description(self) -> dict[str, object]:
        """For a chunk's header."""
        return {
            "encoding": self.encoding,
            "layers": len(self.layers),
            "row_bytes": self.row_bytes,
            "kinds": sorted({layer[1:] for layer in self.layers})[:8],
        }


class Rank(NamedTuple):
    """A worker's place in its engine."""

    number: int  # Within its tensor-parallel group.
    size: int  # Of that group.
    stage: int = 0  # Of the pipeline.
    pcp: int = 0  # Its rank for prefill context parallelism.
    dcp: int = 0  # And for decode context parallelism.
    host: str = ""


@dataclass(frozen=True)
class RankLayout:
    """One rank's groups, each with the layers of its pipeline stage."""

    kernel: str
    groups: tuple[Group, ...]
    rank: Rank
    heads: dict[str, range]  # By layer: those of its heads that this rank holds.


def merge(ranks: Sequence[RankLayout]) -> tuple[Group, ...]:
    groups = []
    for parts in zip(*(rank.groups for rank in ranks), strict=True):
        shapes = {(part.block_tokens, part.block_rows) for part in parts if part.layers}
        shapes = shapes or {(parts[0].block_tokens, 0)}
        layers = {layer for part in parts for layer in part.layers}
        if len(shapes) != 1 or len({layer.name for layer in layers}) != len(layers):
            raise Unsupported("the ranks lay out one cache group in different ways")
        groups.append(Group(*shapes.pop(), tuple(sorted(layers, key=_in_model_order))))
    return tuple(groups)


def _in_model_order(layer: Layer) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), layer.name)
