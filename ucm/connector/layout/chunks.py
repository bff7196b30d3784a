"""Works out which chunks a request needs in order to resume at a given token."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import NamedTuple

import msgspec

from ucm.connector.layout.groups import Group
from ucm.settings import Settings


class Span(NamedTuple):
    """The tokens [start, stop) of one chunk of a cache group.

    A span never crosses a multiple of `chunk_tokens`.
    """

    group: int
    start: int
    stop: int


class Rule(NamedTuple):
    """How vLLM treats a cache group."""

    # Given a number of computed tokens, returns how many of the first ones vLLM no longer needs.
    skipped: Callable[[int], int]
    is_state: bool  # True if a block holds the recurrent state after its last token.
    # True for a draft model's window, which is read only before a request's last token.
    is_draft: bool = False
    replay: int = 0  # vLLM recomputes this many of a hit's last tokens to rebuild the group.


class ChunkLayout:
    """Divides a request's tokens into chunks, for every cache group of a model.

    Args:
        groups: The shape of each of vLLM's cache groups.
        rules: How vLLM treats each of those groups.
        settings: Gives the sizes of chunks and checkpoints, which are rounded up to whole blocks.
        lookahead: The number of later tokens that a draft model's KV at a position depends on.
        allow_tails: Whether a hit may end inside a block, if the model's cache permits that.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        rules: Sequence[Rule],
        settings: Settings,
        lookahead: int = 0,
        allow_tails: bool = True,
    ) -> None:
        self.groups = groups
        self._rules = rules
        self.lookahead = lookahead
        # These four are numbers of tokens. `block` is a whole number of blocks in every group.
        self.block = math.lcm(*(group.block_tokens for group in groups))
        self.chunk = _round_up(settings.chunk_tokens, self.block)
        self.checkpoint = _round_up(settings.checkpoint_tokens, self.chunk)
        self.replay = max(rule.replay for rule in rules)

        # These lists hold the indices of the groups of each kind. A group counts as full attention
        # if vLLM still needs its first token after any number of tokens.
        self.cached = [i for i, group in enumerate(groups) if group.layers]
        self.full = [i for i in self.cached if not rules[i].skipped((1 << 40) + 1)]
        self.windows_and_states = [i for i in self.cached if i not in self.full]
        self.states = [i for i in self.windows_and_states if rules[i].is_state]
        self.drafts = [i for i in self.windows_and_states if rules[i].is_draft]

        # With any group other than full attention, even one that UCM skips, a request can resume
        # only at the end of a block.
        self._only_full = len(self.full) == len(groups)
        tails = allow_tails and self._only_full and all(group.plain for group in groups)
        self.alignment = 1 if tails else self.block  # A hit ends at a multiple of this.
        # This is the size in bytes of the largest chunk of any group.
        self.longest = max(self.length(Span(index, 0, self.chunk)) for index in range(len(groups)))
        self._descriptions = [group.description() for group in groups]

    def reach(self, tokens: int, keyable: int) -> int:
        """Return the furthest end of a hit in a prompt of `tokens`, of which `keyable` have keys.

        vLLM must compute the prompt's last token. Full attention can load the whole prompt and
        recompute that token, but no other group can step back, so there the hit ends before it.
        """
        loadable = tokens if self._only_full else tokens - 1
        end = min(loadable, min(tokens, keyable) - self.lookahead)
        return max(end, 0) // self.alignment * self.alignment

    def first_needed(self, group: int, end: int) -> int:
        """Return the start of the first block of `group` that resuming at token `end` needs."""
        block = self.groups[group].block_tokens
        return self._rules[group].skipped(end) // block * block

    def first_read(self, group: int, tokens: int) -> int:
        """Return the first token of `group` that a request of this length may read at all."""
        return self.first_needed(group, tokens) if group in self.drafts else 0

    def spans(
        self, end: int, groups: Iterable[int] | None = None, after: int = 0, tokens: int = 0
    ) -> list[Span]:
        """Return the chunks that a request needs in order to resume at `end`, earliest first.

        Args:
            groups: The cache groups to cover. The default is all that have chunks.
            after: Chunks that end at or before this token are left out.
            tokens: The request's length, if known. A draft model's window may then need less.
        """
        spans: list[Span] = []
        for group in self.cached if groups is None else groups:
            past = max(after, self.first_read(group, tokens))
            start = max(self.first_needed(group, end), past // self.chunk * self.chunk)
            if end > max(start, past):
                borders = range(start - start % self.chunk + self.chunk, end, self.chunk)
                spans += map(Span, repeat(group), [start, *borders], [*borders, end])
        spans.sort(key=attrgetter("stop"))
        return spans

    def rows(self, span: Span) -> int:
        """Return the number of rows in each plane of this chunk."""
        return self.groups[span.group].rows(span.stop - span.start)

    def length(self, span: Span) -> int:
        """Return the size of this chunk's KV in bytes."""
        return self.rows(span) * self.groups[span.group].row_bytes

    def description(self, span: Span, labels: dict[str, str]) -> bytes:
        """Encode the description that goes into this chunk's header, with `labels` added."""
        own = {"group": span.group, "tokens": span.stop - span.start, "rows": self.rows(span)}
        return msgspec.msgpack.encode(own | self._descriptions[span.group] | labels)


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
