"""Keeps each model's rate of prefill, by which an engine that has just started values its hits."""

import os
from typing import Annotated

from cachetools import LRUCache
from msgspec import Meta, msgpack

from ucm.store import messages
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.session import IncomingCall
from ucm.store.kept_file import KeptFile

FILE = "prefill-rates"  # It lies in the disk tier's first folder.
MAX_FILE_BYTES = 64 << 10
MAX_KINDS = 256  # The rates of this many kinds of engine are kept.

Rates = dict[bytes, Annotated[float, Meta(ge=1e-3, le=1e12)]]


class PrefillRates:
    """Handles `messages.PrefillRate`. With a disk tier, the rates outlast a restart."""

    def __init__(self, store: Dispatcher) -> None:
        self._rates: LRUCache[bytes, float] = LRUCache(MAX_KINDS)
        self._packed = b""  # Another thread writes the file, so it gets bytes that never change.
        self._file: KeptFile[Rates] | None = None
        store.register(messages.PrefillRate, self._handle)
        if store.disk:
            self._file = KeptFile(
                os.path.join(store.disk.files.first_folder, FILE),
                MAX_FILE_BYTES,
                pack=lambda: self._packed,
                unpack=msgpack.Decoder(Rates).decode,
                adopt=self._adopt,
            )
            store.hooks.tick.add(self._file.tick)
            store.hooks.close.add(self._file.write)

    def _handle(self, call: IncomingCall, message: messages.PrefillRate) -> None:
        if message.rate:
            self._rates[message.kind] = message.rate
            self._pack()
            if self._file:
                self._file.changed = True
        call.reply(self._rates.get(message.kind, 0.0))

    def _adopt(self, rates: Rates) -> None:
        self._rates.update(rates | dict(self._rates))
        self._pack()

    def _pack(self) -> None:
        self._packed = msgpack.encode(dict(self._rates))
