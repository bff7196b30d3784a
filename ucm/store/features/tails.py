"""Deletes the tails that a chat has left behind.

A *tail* is the short chunk that follows a request's last whole one. Each turn of a chat saves its
own tails, which repeat the tokens of those before. So a chat of short turns would take several
times its size.

These tails stay:
- the last turn's, for the next turn or a retry;
- the one that the last turn went on from, for an edit of its message;
- the first turn's, since many chats may begin alike, as with a document that was sent ahead;
- those of a turn that came twice, or that two turns went on from, since two chats may use them.
"""

from dataclasses import dataclass

from cachetools import FIFOCache

from ucm.store import messages
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.session import IncomingCall
from ucm.store.protocol import End

MAX_KNOWN = 20_000  # This many ends are remembered. An older one's tail stays until it is evicted.


@dataclass(eq=False, slots=True)
class _Turn:
    prompt: bytes
    ends: list[End]
    previous: "_Turn | None"  # This turn went on from that one. The next turn clears this.
    kept: bool  # This turn's tails are never deleted here.
    followed: bool = False  # Another turn has gone on from this one.


class TailCleanup:
    """Handles `messages.Turn`, and links each turn to the one that it went on from."""

    def __init__(self, store: Dispatcher) -> None:
        self._cache = store.cache
        # This has the turn that saved each end, by the end's key.
        self._owners: FIFOCache[bytes, _Turn] = FIFOCache(MAX_KNOWN)
        store.register(messages.Turn, self._handle)

    def _handle(self, call: IncomingCall, message: messages.Turn) -> None:
        self._add(message.prompt, message.passed, message.ends)
        call.reply(None)

    def _add(self, prompt: bytes, passed: list[bytes], ends: list[End]) -> None:
        owners = self._owners
        for end in ends:
            owner = owners.get(end.key)
            if owner and owner.prompt == prompt:  # The same turn has come twice.
                owner.kept = True
                self._own(owner, ends)
                return
        resumed_at = next((key for key in reversed(passed) if key in owners), b"")
        previous = owners.get(resumed_at)
        self._own(_Turn(prompt, ends, previous, kept=previous is None), ends)
        if not previous:
            return
        if previous.followed:
            previous.kept = True
        previous.followed = True
        self._delete_tails(previous, spare=resumed_at)
        if previous.previous:
            self._delete_tails(previous.previous)
            previous.previous = None

    def _own(self, turn: _Turn, ends: list[End]) -> None:
        """Make a turn the owner of its ends, except those that a kept turn owns.

        Where tails end only with a block, a short turn has the same end as the one before.
        """
        for end in ends:
            owner = self._owners.pop(end.key, turn)
            self._owners[end.key] = owner if owner.kept else turn

    def _delete_tails(self, turn: _Turn, spare: bytes = b"") -> None:
        if turn.kept:
            return
        for key, tails in turn.ends:
            if key != spare and self._owners.get(key) is turn:
                del self._owners[key]
                self._discard(tails)

    def _discard(self, keys: list[bytes]) -> None:
        memory = self._cache.memory
        for chunk in map(memory.chunks.get, keys):
            if chunk and not chunk.ref_count:  # A held chunk stays, because somebody is using it.
                memory.drop(chunk)
        for tier in self._cache.lower.values():
            tier.discard(keys)
