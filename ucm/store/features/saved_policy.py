"""Keeps what the eviction policy has learned in a file, so that a restart does not lose it."""

import os

from msgspec import msgpack

from ucm.store import messages
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.eviction.reuse import Tables
from ucm.store.kept_file import KeptFile

FILE = "policy"  # It lies in the disk tier's first folder.
MAX_FILE_BYTES = 16 << 20


class SavedPolicy:
    """A file that is damaged, or holds another kind of policy, is ignored and later replaced."""

    def __init__(self, store: Dispatcher) -> None:
        if not store.disk:
            return
        model = store.cache.memory.history.model
        self.file = KeptFile(
            os.path.join(store.disk.files.first_folder, FILE),
            MAX_FILE_BYTES,
            pack=lambda: msgpack.encode(model.learned()),
            unpack=msgpack.Decoder(Tables).decode,
            adopt=model.adopt,
        )
        store.hooks.finish.add(self._finished)
        store.hooks.tick.add(self.file.tick)
        store.hooks.close.add(self.file.write)

    def _finished(self, request: messages.Finish) -> None:
        self.file.changed = True
