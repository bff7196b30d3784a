"""The limits and the values of the store's protocol. `messages.py` has the calls themselves."""

import os
from collections.abc import Sequence
from enum import IntEnum
from typing import Annotated, Literal, NamedTuple, get_args

import msgspec
from msgspec import Meta

from ucm.monitor import Readings
from ucm.store.chunk import KEY_BYTES, MAX_DESCRIPTION_BYTES
from ucm.terminal import printable

VERSION = 2

MAX_MESSAGE_BYTES = 16 << 20
MAX_KEYS = 1 << 16  # Keys in one message.
MAX_HOLDS = 8192  # Leases, reservations and unanswered calls of one session.
MAX_TIMEOUT = 600.0  # Seconds.
MAX_AWAITED = 8  # Texts in which an engine says what it waits for.
MAX_AWAITED_LENGTH = 200  # Characters of each such text.
MAX_ENDS = 8  # Of one turn of a chat.
MAX_GROUPS = 64  # Tails at one such end.
MAX_HOSTS = 256  # Of one engine, in a store's status.
MAX_RECALLED = 8192  # Keys of one kind, or digests, in one question to the history.
MAX_COUNT = 1 << 62
LEASE_SHARE = 0.75  # The part of the pool that leases may hold. The rest keeps saves moving.

STORED = -1  # In place of an offset: the store has this chunk already.
RESIZED = -1  # In place of a call's id: the result is the pool's new size, which nobody asked for.

Key = Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
Count = Annotated[int, Meta(ge=0)]
Pausable = Literal["loads", "saves"]
PAUSABLE: tuple[Pausable, ...] = get_args(Pausable)


class Tier(IntEnum):
    """Where a chunk is, from the fastest tier to the slowest."""

    ABSENT = 0
    MEMORY = 1
    DISK = 2
    REMOTE = 3

    @property
    def label(self) -> str:
        """The tier's name in metrics and logs."""
        return self.name.lower()


class StoreError(Exception):
    """The store did not answer, or refused a call."""

    def __init__(self, *causes: object) -> None:
        # A cause may repeat a path, or another process's words.
        super().__init__(*(printable(str(cause)) for cause in causes))


class Slot(NamedTuple):
    offset: int  # Where the payload starts in the pool, in bytes.
    length: int  # Bytes of payload.
    tier: Tier  # Where the chunk came from.


class Found(NamedTuple):
    tiers: bytes  # The fastest `Tier` that has each key.
    rates: list[float]  # Bytes per second that each `Tier` reads. 0 if unknown.
    probes: int  # How many keys one `probe` should ask about. 0 if it could find no more.
    # Whether the tier through which engines would hand chunks over can be read, and written.
    readable: bool
    writable: bool
    paused: bool = False  # Loads are paused, so every key is reported absent.
    slots: Sequence[Slot | None] = ()  # One for each key, if the call asked for a lease.


class NewChunk(NamedTuple):
    key: Key
    length: Count  # Bytes of payload.
    description: Annotated[bytes, Meta(max_length=MAX_DESCRIPTION_BYTES)]  # A msgpack map.


class Reserved(NamedTuple):
    # Where to write each new chunk's payload, or STORED. The list ends where room does, and is
    # None while saves are paused.
    offsets: list[int] | None
    room_soon: bool  # The list is short, but more room is about to come free.


class End(NamedTuple):
    """A token up to which a request has saved, and from which a later one can go on."""

    key: Key  # Of the first cache group's chunk that ends there.
    tails: Annotated[list[Key], Meta(max_length=MAX_GROUPS)]  # Empty after a whole chunk.


class Reported(NamedTuple):
    readings: Readings
    flushed: bool  # The lower tiers have all that they can take for now.


class ChunkHistory(IntEnum):
    """What has become of a chunk."""

    UNKNOWN = 0
    THERE = 1
    LOST = 2  # It was stored once.
    UNSAVED = 3  # A request has computed it, and it was never stored.


class Recalled(NamedTuple):
    histories: bytes  # A `ChunkHistory` for each key.
    marks: bytes  # Those that each digest had before.


class Divergence(NamedTuple):
    """Prompts that have parted from earlier ones at one token."""

    model: Annotated[str, Meta(max_length=1024)]
    position: Count
    requests: Count
    missed_tokens: Count
    repeated_tokens: Count  # About so many of those had been sent before, after other tokens.


class Erased(NamedTuple):
    chunks: int
    size: int  # Bytes.


class TierStatus(msgspec.Struct, omit_defaults=True):
    readable: bool
    writable: bool
    used: int | None = None  # Bytes. A remote tier has `url` in place of the two sizes.
    capacity: int | None = None
    url: str | None = None
    write_budget: int | None = None  # Bytes a day.


TierStatuses = dict[str, TierStatus]  # By the tier's label.


class StoreStatus(msgspec.Struct):
    pid: int
    uptime_seconds: int
    engines: int
    tiers: TierStatuses
    disk_path: list[bytes]
    pinned_bytes: int
    paused: list[str]
    totals: dict[str, int]  # The counters of the store and its engines, by series.
    awaited: list[list[str]] = []  # For each engine that is not ready, what it waits for.
    hosts: dict[str, TierStatuses] = {}  # Of the engines that span hosts, this one among them.
    divergences: list[Divergence] = []
    # By tier, and by how many times its size it would have, such as "0.5".
    estimated_hit_rates: dict[str, dict[str, float]] = {}
    tenant_share: float = 0.0
    tenants: dict[str, dict[str, int]] = {}  # By tier and label: the bytes of the largest.
    server_id: str = ""  # Its notes in the disk tier's folders are named after this.

    @property
    def folders(self) -> list[str]:
        """`disk_path` travels as bytes, because a path need not be valid text."""
        return list(map(os.fsdecode, self.disk_path))


def encode(*fields: object) -> bytes:
    return msgspec.msgpack.encode(fields)


def decode(message: bytes) -> list[object]:
    try:
        return msgspec.msgpack.decode(message, type=list[object])
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise StoreError(f"unreadable message: {error}") from None
