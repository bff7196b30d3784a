"""Which planes of a chunk each host of an engine holds. A plane is one head of one layer.

A host stores a *part*: an ordinary chunk with only its own planes, in the usual order, under a key
of its own. A *cut* is the parts of one engine's hosts. Any engine of the same model can read any
cut, and an engine on one host has the cut whose one part is the whole chunk.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ucm.connector.layout.groups import Group, RankLayout, Unsupported

Heads = tuple[tuple[int, ...], ...]  # For each layer of a group, the numbers of some of its heads.
Sharding = tuple[tuple[Heads, ...], ...]  # By group, then by host.

_KEPT_BYTES = 6  # At a key's end: the chunk's group and its number of tokens.


@dataclass(frozen=True)
class Part:
    name: bytes  # Empty for the whole chunk.
    heads: Heads = field(compare=False)
    row_bytes: int = field(compare=False)

    @classmethod
    def of(cls, group: Group, heads: Heads) -> "Part":
        pairs = zip(group.layers, heads, strict=True)
        row_bytes = sum(layer.width * len(own) for layer, own in pairs)
        text = ";".join(",".join(map(str, own)) for own in heads)
        whole = heads == _all_heads(group)
        return cls(b"" if whole else hashlib.sha256(text.encode()).digest(), heads, row_bytes)

    @classmethod
    def whole(cls, group: Group) -> "Part":
        return cls.of(group, _all_heads(group))

    @classmethod
    def held_by(cls, group: Group, ranks: Sequence[RankLayout]) -> "Part":
        held = [{h for rank in ranks for h in rank.heads.get(x.name, ())} for x in group.layers]
        return cls.of(group, tuple(tuple(sorted(each)) for each in held))

    def key(self, chunk_key: bytes) -> bytes:
        if not self.name:
            return chunk_key
        digest = hashlib.sha256(b"ucm part" + self.name + chunk_key).digest()
        return digest[:-_KEPT_BYTES] + chunk_key[-_KEPT_BYTES:]

    def planes(self) -> set[tuple[int, int]]:
        """Each as the number of its layer, and of its head."""
        return {(layer, head) for layer, heads in enumerate(self.heads) for head in heads}

    def columns(self, group: Group) -> dict[tuple[str, int], int]:
        """Where each (layer, head) starts. Heads come first, so a rank's share is one range."""
        columns, column = {}, 0
        for head, layer in sorted((head, layer) for layer, head in self.planes()):
            columns[group.layers[layer].name, head] = column
            column += group.layers[layer].width
        return columns


# Where a chunk lies that is loaded or saved in parts: for each host, its parts with their offsets
# in its pool.
Placement = dict[str, list[tuple[Part, int]]]


def parts_by_host(groups: Sequence[Group], ranks: Sequence[RankLayout]) -> dict[str, list[Part]]:
    """For each host, in the order of its lowest rank, its part of each group. One may be empty."""
    if any(Part.held_by(group, ranks).name for group in groups):
        raise Unsupported("the ranks together do not hold all heads of a layer")
    hosts: dict[str, list[RankLayout]] = {}
    for each in ranks:
        hosts.setdefault(each.rank.host, []).append(each)
    return {host: [Part.held_by(group, own) for group in groups] for host, own in hosts.items()}


def host_name(host: str) -> str:
    return host.rpartition("/")[0]


def host_labels(hosts: Iterable[str]) -> list[str]:
    """For people. Containers on one machine may have the same name, so each gets a number."""
    return [f"{number}:{host_name(host)}" for number, host in enumerate(hosts)]


def cover(needed: Part, offered: Iterable[Part]) -> list[Part] | None:
    """Those of the offered parts that a host reads to get the planes of `needed`."""
    missing, chosen = needed.planes(), []
    for part in sorted(offered, key=lambda part: part != needed):
        if missing & (planes := part.planes()):
            missing -= planes
            chosen.append(part)
    return None if missing else chosen


def save_turns(own: RankLayout, near: Sequence[RankLayout]) -> dict[str, tuple[int, int]]:
    """Ranks of one host that hold the same bytes split their save. For each layer of `own`: its
    place among the host's ranks, `near`, that do, and their number."""
    turns = {}
    for layer, heads in own.heads.items():
        replicas = [each.rank for each in near if each.heads.get(layer) == heads]
        turns[layer] = (replicas.index(own.rank), len(replicas))
    return turns


def _all_heads(group: Group) -> Heads:
    return tuple(tuple(range(layer.heads)) for layer in group.layers)
