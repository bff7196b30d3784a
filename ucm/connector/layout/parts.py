"""Which planes of a chunk each host of an engine holds. A plane is one head of one layer.

A host stores a *part*: an ordinary chunk with only that host's planes, in the usual order, under a
key of its own. A *sharding* is the way in which one engine's hosts divide a chunk into parts. Any
engine of the same model can read any sharding. On a single host, the one part is the whole chunk.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ucm.connector.layout.groups import Group, RankLayout, Unsupported

Heads = tuple[tuple[int, ...], ...]  # For each layer of a group, the numbers of some of its heads.
Sharding = tuple[tuple[Heads, ...], ...]  # It is indexed by group, and then by host.

# A key ends with the chunk's group and its number of tokens. A part's key keeps those bytes.
_KEPT_BYTES = 6


@dataclass(frozen=True)
class Part:
    """The planes of a cache group's chunks that one host stores."""

    name: bytes  # A digest of `heads`. It is empty if the part is the whole chunk.
    heads: Heads = field(compare=False)
    row_bytes: int = field(compare=False)  # The bytes in one row of all of its planes.

    @classmethod
    def of(cls, group: Group, heads: Heads) -> "Part":
        """Return the part of `group` that consists of these heads."""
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
        """Return the part of `group` that these ranks hold together."""
        held = [{h for rank in ranks for h in rank.heads.get(x.name, ())} for x in group.layers]
        return cls.of(group, tuple(tuple(sorted(each)) for each in held))

    def key(self, chunk_key: bytes) -> bytes:
        """Return the key under which this part of a chunk is stored."""
        if not self.name:
            return chunk_key
        digest = hashlib.sha256(b"ucm part" + self.name + chunk_key).digest()
        return digest[:-_KEPT_BYTES] + chunk_key[-_KEPT_BYTES:]

    def planes(self) -> set[tuple[int, int]]:
        """Return each plane as the number of its layer and the number of its head."""
        return {(layer, head) for layer, heads in enumerate(self.heads) for head in heads}

    def columns(self, group: Group) -> dict[tuple[str, int], int]:
        """Map each (layer name, head) to its column: the total width of the planes before it.

        Planes are ordered by head first, so that a rank's slice is one contiguous range.
        """
        columns = {}
        column = 0
        for head, layer in sorted((head, layer) for layer, head in self.planes()):
            columns[group.layers[layer].name, head] = column
            column += group.layers[layer].width
        return columns


# A placement says where a chunk lies that is loaded or saved in parts. It maps each host to its
# parts, each with its offset in that host's pool.
Placement = dict[str, list[tuple[Part, int]]]


def parts_by_host(groups: Sequence[Group], ranks: Sequence[RankLayout]) -> dict[str, list[Part]]:
    """Return each host's part of each group, with the hosts in the order of their lowest ranks.

    A part may be empty, if the host's pipeline stages have no layer of that group.
    """
    if any(Part.held_by(group, ranks).name for group in groups):
        raise Unsupported("the ranks together do not hold all heads of a layer")
    hosts: dict[str, list[RankLayout]] = {}
    for each in ranks:
        hosts.setdefault(each.rank.host, []).append(each)
    return {host: [Part.held_by(group, own) for group in groups] for host, own in hosts.items()}


def host_name(host: str) -> str:
    """Return the machine's name, which is the readable start of a `Rank.host`."""
    return host.rpartition("/")[0]


def host_labels(hosts: Iterable[str]) -> list[str]:
    """Label hosts for people. Containers may have the same name, so each label has a number."""
    return [f"{number}:{host_name(host)}" for number, host in enumerate(hosts)]


def cover(needed: Part, offered: Iterable[Part]) -> list[Part] | None:
    """Choose among `offered` the parts that hold all planes of `needed`, or return None."""
    missing = needed.planes()
    chosen = []
    for part in sorted(offered, key=lambda part: part != needed):  # An exact match comes first.
        planes = part.planes()
        if missing & planes:
            missing -= planes
            chosen.append(part)
    return None if missing else chosen


def save_turns(own: RankLayout, near: Sequence[RankLayout]) -> dict[str, tuple[int, int]]:
    """Divide the work of a save among the ranks of one host that hold the same bytes.

    `near` lists all ranks on the host of `own`. For each layer of `own`, the result has its index
    among the ranks that replicate that layer's heads, and the number of those ranks.
    """
    turns = {}
    for layer, heads in own.heads.items():
        replicas = [each.rank for each in near if each.heads.get(layer) == heads]
        turns[layer] = (replicas.index(own.rank), len(replicas))
    return turns


def _all_heads(group: Group) -> Heads:
    return tuple(tuple(range(layer.heads)) for layer in group.layers)
