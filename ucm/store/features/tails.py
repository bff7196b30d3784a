"""Deletes the tails that a chat has left behind. Each turn saves its own, which repeat the tokens
of those before, so a chat of short turns would take several times its size.

These stay:
- the last turn's, for the next turn or a retry;
- the one that the last turn went on from, for an edit of its message;
- the first turn's, since many chats may begin alike, as with a document that was sent ahead;
- those of a turn that came twice, or that two went on from, since two chats may share them.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from ucm.store.protocol import End

MAX_KNOWN = 20_000  # Ends that are remembered. The tail of an older one stays until it is evicted.


@dataclass(eq=False, slots=True)
class _Turn:
    prompt: bytes
    ends: list[End]
    before: "_Turn | None"  # The turn that it went on from, until another goes on from this one.
    kept: bool
    followed: bool = False


class Turns:
    def __init__(self, discard: Callable[[list[bytes]], None]) -> None:
        self._discard = discard
        self._owners: OrderedDict[bytes, _Turn] = OrderedDict()  # By an end's key, oldest first.

    def add(self, prompt: bytes, passed: list[bytes], ends: list[End]) -> None:
        """Takes the fields of `messages.Turn`."""
        owners = self._owners
        for end in ends:
            if (same := owners.get(end.key)) and same.prompt == prompt:
                same.kept = True
                return self._own(same, ends)
        resumed = next(filter(owners.__contains__, reversed(passed)), b"")
        before = owners.get(resumed)
        self._own(_Turn(prompt, ends, before, kept=not before), ends)
        if before:
            before.kept |= before.followed
            earlier, before.before, before.followed = before.before, None, True
            self._retire(before, spare=resumed)
            if earlier:
                self._retire(earlier)

    def _own(self, turn: _Turn, ends: list[End]) -> None:
        """Where tails end only with a block, a short turn has the same end as the one before."""
        owners = self._owners
        for end in ends:
            owner = owners.pop(end.key, turn)
            owners[end.key] = owner if owner.kept else turn
        while len(owners) > MAX_KNOWN:
            owners.popitem(last=False)

    def _retire(self, turn: _Turn, spare: bytes = b"") -> None:
        for key, tails in () if turn.kept else turn.ends:
            if key != spare and self._owners.get(key) is turn:
                del self._owners[key]
                self._discard(tails)
