"""The server's side of `ucm clear`. The command itself deletes what the lower tiers have."""

from ucm.store import messages
from ucm.store.catalog import ChunkFilter
from ucm.store.chunk import Header, header_or_none
from ucm.store.core.checks import ChunkCheck
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.lower_tier import LowerTier
from ucm.store.core.memory.chunk import Chunk
from ucm.store.core.session import IncomingCall
from ucm.store.protocol import Erased


class Eraser(ChunkCheck):
    """Drops chunks from memory by their labels, also those being saved, read or written."""

    def __init__(self, store: Dispatcher) -> None:
        self._store = store
        # Only a chunk's header tells whose it is, and a chunk that is being read has none yet. So
        # this keeps, for each such chunk, what has been erased since its read began.
        self._erased_during: dict[Chunk, list[ChunkFilter]] = {}
        store.cache.checks.append(self)
        store.register(messages.Erase, self._handle_erase)
        store.register(messages.Forget, self._handle_forget)

    def accepts_read(self, chunk: Chunk, header: Header, source: LowerTier) -> bool:
        choices = self._erased_during.pop(chunk, None)
        return not choices or not any(choice.matches(header) for choice in choices)

    def erase(self, choice: ChunkFilter, pretend: bool) -> list[Chunk]:
        """Drop the chunks that have the labels of `choice`, unless `pretend`. Returns them."""
        store = self._store
        memory = store.cache.memory
        labelled = [chunk for chunk in memory.chunks.values() if not chunk.filling]
        labelled += [chunk for chunk in store.saver.reserved if not chunk.dropped]
        chosen = [chunk for chunk in labelled if choice.matches(header_or_none(memory.slot(chunk)))]
        if pretend:
            return chosen
        for chunk in chosen:
            memory.drop(chunk)
        # Building the map anew also forgets the reads that have failed since the last time.
        self._erased_during = {
            chunk: [*self._erased_during.get(chunk, ()), choice] for chunk in store.leaser.reading
        }
        for tier in store.cache.lower.values():
            tier.invalidate([chunk.key for chunk in chosen if tier.is_writing(chunk.key)])
        return chosen

    def _handle_erase(self, call: IncomingCall, message: messages.Erase) -> None:
        erased = self.erase(message.choice, message.pretend)
        if not message.pretend:
            self._store.hooks.erase.run(message.choice)
        call.reply(Erased(len(erased), sum(chunk.size for chunk in erased)))

    def _handle_forget(self, call: IncomingCall, message: messages.Forget) -> None:
        for tier in self._store.cache.lower.values():
            tier.forget(message.keys)
        call.reply(None)
