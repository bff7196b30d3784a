"""Which chunks a request needs in order to resume at a given token."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import NamedTuple

import msgspec

from ucm.connector.layout.groups import Group
from ucm.settings import Settings


class Span(NamedTuple):
    """The tokens of one chunk. It never crosses a multiple of `chunk_tokens`."""

    group: int
    start: int
    stop: int


class Rule(NamedTuple):
    """How vLLM treats a cache group."""

    skipped: Callable[[int], int]  # How many of so many computed tokens it no longer needs.
    is_state: bool  # A block holds the state after its last token.
    is_draft: bool = False  # A drafter's window, which is read only before a request's last token.
    replay: int = 0  # It computes so many of a hit's last tokens again, to rebuild the group.


class ChunkLayout:
    def __init__(
        self,
        groups: Sequence[Group],
        rules: Sequence[Rule],
        settings: Settings,
        lookahead: int = 0,
        allow_tails: bool = True,
    ) -> None:
        self.groups, self._rules = groups, rules
        self.lookahead = lookahead  # Later tokens that a draft model's KV depends on.
        self.block = math.lcm(*(group.block_tokens for group in groups))
        self.chunk = _round_up(settings.chunk_tokens, self.block)
        self.checkpoint = _round_up(settings.checkpoint_tokens, self.chunk)
        self.replay = max(rule.replay for rule in rules)
        self.cached = [i for i, group in enumerate(groups) if group.layers]
        self.full = [i for i in self.cached if not rules[i].skipped((1 << 40) + 1)]
        self.windows_and_states = [
            i for i in self.cached if i not in self.full
        ]  # Windows and states.
        self.states = [i for i in self.windows_and_states if rules[i].is_state]
        self.drafts = [i for i in self.windows_and_states if rules[i].is_draft]
        # Any other group, even a skipped one, lets a request resume only at a block's end.
        self._only_full = len(self.full) == len(groups)
        tails = allow_tails and self._only_full and all(group.plain for group in groups)
        self.alignment = 1 if tails else self.block  # A hit ends at a multiple of this.
        self.longest = max(self.length(Span(index, 0, self.chunk)) for index in range(len(groups)))
        self._descriptions = [group.description() for group in groups]

    def reach(self, tokens: int, keyable: int) -> int:
        """The furthest end of a hit for a prompt of this length. Full attention may load all of it
        and compute the last token again; no other group can step back."""
        end = min(tokens - (not self._only_full), min(tokens, keyable) - self.lookahead)
        return max(end, 0) // self.alignment * self.alignment

    def first_needed(self, group: int, end: int) -> int:
        block = self.groups[group].block_tokens
        return self._rules[group].skipped(end) // block * block

    def first_read(self, group: int, tokens: int) -> int:
        """A request of so many tokens reads nothing before this, wherever it resumes."""
        return self.first_needed(group, tokens) if group in self.drafts else 0

    def spans(
        self, end: int, groups: Iterable[int] | None = None, after: int = 0, tokens: int = 0
    ) -> list[Span]:
        """Those that resuming at `end` needs and that reach past `after`, earliest first. A request
        whose number of `tokens` is given may need fewer."""
        spans: list[Span] = []
        for group in self.cached if groups is None else groups:
            past = max(after, self.first_read(group, tokens))
            start = max(self.first_needed(group, end), past // self.chunk * self.chunk)
            if end > max(start, past):
                cuts = range(start - start % self.chunk + self.chunk, end, self.chunk)
                spans += map(Span, repeat(group), [start, *cuts], [*cuts, end])
        spans.sort(key=attrgetter("stop"))
        return spans

    def rows(self, span: Span) -> int:
        return self.groups[span.group].rows(span.stop - span.start)

    def length(self, span: Span) -> int:
        return self.rows(span) * self.groups[span.group].row_bytes

    def description(self, span: Span, labels: dict[str, str]) -> bytes:
        own = {"group": span.group, "tokens": span.stop - span.start, "rows": self.rows(span)}
        return msgspec.msgpack.encode(own | self._descriptions[span.group] | labels)


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
