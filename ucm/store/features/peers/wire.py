"""What stores tell each other, and what they leave in the directory.

Every message is one-way and may be lost. Whoever waits for an answer has a deadline.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

from ucm.store.catalog import ChunkFilter
from ucm.store.protocol import Count, Key

# This is part of every name in the directory, so stores of different versions never meet.
VERSION = 1
ID_BYTES = 8  # The length of a store's random id.
MAX_BATCH = 256  # An offer or an invalidation names at most this many chunks.
MAX_MESSAGE_BYTES = 128 << 10


class Contact(msgspec.Struct, array_like=True, frozen=True):
    """All that it takes to send messages to a store."""

    address: str
    port: int
    # The store accepts a connection only from those who know this key, which is in the directory.
    curve_key: bytes


class Card(msgspec.Struct, array_like=True, frozen=True):
    """What a store says about itself in the directory."""

    name: str
    contact: Contact
    folder: str  # This is `Codec.folder`. Only stores with the same one exchange chunks.
    capacity: Count  # The bytes of its largest tier.
    free: Count  # The unused bytes of that tier.
    draining: bool
    applied: tuple[int, int]  # The id of the last order that it has carried out.

    def __str__(self) -> str:
        return f"{self.name} at {self.contact.address}"


class PeerMessage(msgspec.Struct, array_like=True, tag=True):
    """The base of all messages between stores."""

    sender: Contact


class Knock(PeerMessage):
    """Ask for a sign of life, which tells a store that is busy from one that is gone."""


class Present(PeerMessage):
    """Answer a `Knock`."""


class Fetch(PeerMessage):
    """Ask a store to write one chunk into the sender's inbox."""

    id: int
    key: Key
    size: Count  # The bytes of the chunk's slot.
    inbox: bytes  # This tells the transport how to reach the inbox.
    offset: Count  # The chunk's place in the inbox.


class Fetched(PeerMessage):
    """Answer a `Fetch`."""

    id: int
    size: Count  # The bytes that have been written, or 0 if the chunk cannot be had.


class Offer(PeerMessage):
    """Ask a store to fetch and keep some chunks, because the sender is being drained."""

    id: int
    chunks: Annotated[list[tuple[Key, Count]], Meta(max_length=MAX_BATCH)]  # Keys and slot sizes.


class Taken(PeerMessage):
    """Answer an `Offer` with the chunks that the store has now."""

    id: int
    keys: Annotated[list[Key], Meta(max_length=MAX_BATCH)]


AnyPeerMessage = Knock | Present | Fetch | Fetched | Offer | Taken


class EraseOrder(msgspec.Struct, array_like=True, tag=True):
    """Tells all stores, through the directory, to delete the chunks with some labels."""

    choice: ChunkFilter


class InvalidateOrder(msgspec.Struct, array_like=True, tag=True):
    """Tells all stores that each key's copies are wrong, if they were saved by its time in ns."""

    times: Annotated[list[tuple[Key, Count]], Meta(max_length=MAX_BATCH)]


AnyOrder = EraseOrder | InvalidateOrder
