"""The limits and the values of the store's protocol. `messages.py` has the calls themselves."""

import os
from collections.abc import Sequence
from enum import IntEnum
from typing import Annotated, Literal, NamedTuple, get_args

import msgspec
from msgspec import Meta

from ucm.monitor import Readings, Series
from ucm.store.chunk import KEY_BYTES, MAX_DESCRIPTION_BYTES
from ucm.terminal import printable

VERSION = 2  # A client joins only a server of its own version.

MAX_MESSAGE_BYTES = 16 << 20
MAX_KEYS = 1 << 16  # One message may have this many keys.
MAX_HOLDS = 8192  # One session may have this many leases, reservations and unanswered calls.
MAX_TIMEOUT = 600.0  # A call may wait this many seconds.
MAX_AWAITED = 8  # An engine may say in this many texts what it waits for.
MAX_AWAITED_LENGTH = 200  # Each such text may have this many characters.
MAX_ENDS = 8  # One turn of a chat may have this many `End`s.
MAX_GROUPS = 64  # One `End` may have this many tails, one for each cache group.
MAX_HOSTS = 256  # A store's status may show this many hosts of one engine.
MAX_RECALLED = 8192  # One `Recall` may have this many keys of each kind, and this many digests.
MAX_COUNT = 1 << 62  # Sums stop here, so that they always fit into a message.
DIGEST_BYTES = 8  # The length of each digest in a `Recall`.
LEASE_FRACTION = 0.75  # Leases may hold this fraction of the pool. The rest keeps saves moving.

STORED = -1  # In place of an offset, this says that the store has the chunk already.
RESIZED = -1  # In place of a call's id, this marks a reply that announces the pool's new size.

Key = Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
Count = Annotated[int, Meta(ge=0)]
Pausable = Literal["loads", "saves"]
PAUSABLE: tuple[Pausable, ...] = get_args(Pausable)


class Tier(IntEnum):
    """Where a chunk is, from the fastest tier to the slowest."""

    ABSENT = 0
    MEMORY = 1
    DISK = 2
    PEER = 3
    REMOTE = 4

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
    """Where a leased chunk lies in the pool."""

    offset: int  # Where the payload starts in the pool, in bytes.
    length: int  # The bytes of the payload.
    tier: Tier  # Where the chunk came from.


class Found(NamedTuple):
    """The result of a `Find`."""

    tiers: bytes  # This has the fastest `Tier` that has each key.
    rates: list[float]  # This has the bytes per second that each `Tier` reads, or 0 if unknown.
    probes: int  # One probe should ask about this many keys. It is 0 if a probe can find no more.
    # These tell whether the tier through which engines pass chunks to each other works.
    readable: bool
    writable: bool
    paused: bool = False  # Loads are paused, so every key is reported absent.
    slots: Sequence[Slot | None] = ()  # This has one for each key, if the call asked for a lease.


class NewChunk(NamedTuple):
    """A chunk for which a `Reserve` asks for a slot."""

    key: Key
    length: Count  # The bytes of the payload.
    # This msgpack map goes into the chunk's header. It has labels such as the model and the salt.
    description: Annotated[bytes, Meta(max_length=MAX_DESCRIPTION_BYTES)]


class Reserved(NamedTuple):
    """The result of a `Reserve`."""

    # This has the place in the pool for each new chunk's payload, or STORED. The list ends where
    # room does, and is None while saves are paused.
    offsets: list[int] | None
    room_soon: bool  # The list is short, but more room is about to come free.


class End(NamedTuple):
    """A token up to which a request has saved, and from which a later one can go on."""

    key: Key  # The key of the first cache group's chunk that ends at this token.
    # These are the short chunks that end at this token. There are none after a whole chunk.
    tails: Annotated[list[Key], Meta(max_length=MAX_GROUPS)]


class Reported(NamedTuple):
    """The result of a `Report`."""

    readings: Readings  # The store's metrics, for the engine to export.
    flushed: bool  # The lower tiers have all that they can take for now.


class ChunkHistory(IntEnum):
    """What has become of a chunk."""

    UNKNOWN = 0
    THERE = 1
    LOST = 2  # The chunk was stored once, and is gone.
    UNSAVED = 3  # A request has computed the chunk, and it was never stored.
    PENDING = 4  # A request that is still running is expected to save the chunk.


class Recalled(NamedTuple):
    """The result of a `Recall`."""

    histories: bytes  # This has a `ChunkHistory` for each lacking key, and then each wanted one.
    marks: bytes  # This has the marks that each digest had before the call.


class Divergence(NamedTuple):
    """Counts the prompts that matched earlier ones only up to the token at `position`."""

    model: Annotated[str, Meta(max_length=1024)]
    position: Count
    requests: Count
    missed_tokens: Count
    repeated_tokens: Count  # About this many missed tokens had been sent before, after others.


class Erased(NamedTuple):
    """The result of an `Erase`: how many chunks it has dropped, and their bytes."""

    chunks: int
    size: int


class PeerStatus(NamedTuple):
    """One store in the directory of peers."""

    name: str
    is_live: bool  # Its heartbeats arrive.
    applied: tuple[int, int]  # It has carried out all orders up to the one with this id.


class DrainStatus(msgspec.Struct):
    """The result of a `Drain`. In the end, `given`, `shared` and `left` add up to `chunks`."""

    done: bool = False
    peers: int = 0  # This many peers could be offered chunks.
    chunks: int = 0
    given: int = 0
    given_bytes: int = 0
    shared: int = 0  # Peers had these chunks already.
    left: int = 0  # No peer has taken these.
    failed_peers: list[str] = []  # These have refused an offer, or not answered it.


class TierStatus(msgspec.Struct, omit_defaults=True):
    """The health and the size of one tier. All sizes are in bytes."""

    readable: bool
    writable: bool
    used: int | None = None  # A remote tier has `url` in place of the two sizes.
    capacity: int | None = None
    url: str | None = None
    peers: int | None = None  # The peer tier reaches this many other stores.
    write_budget: int | None = None  # The tier may write this many bytes a day.
    compresses: bool = False  # The tier now compresses what it writes.


TierStatuses = dict[str, TierStatus]  # Each goes by its tier's label.


class StoreStatus(msgspec.Struct):
    """The result of a `Status`."""

    pid: int
    uptime_seconds: int
    engines: int
    tiers: TierStatuses
    disk_path: list[bytes]
    pinned_bytes: int
    paused: list[str]
    totals: dict[Series, int]  # The counters of the store and its engines, by series.
    awaited: list[list[str]] = []  # This has what each engine that is not ready waits for.
    # This has the tiers of each host, including this one, of the engines that span several.
    hosts: dict[str, TierStatuses] = {}
    divergences: list[Divergence] = []
    # These go by tier, and then by a multiple of the tier's real size, such as "0.5".
    estimated_hit_rates: dict[str, dict[str, float]] = {}
    tenant_share: float = 0.0
    tenants: dict[str, dict[str, int]] = {}  # The largest tenants' bytes, by tier and label.
    metrics_label: str = ""  # The value of the label `store` in this store's metrics.
    server_id: str = ""  # The server's notes in the disk tier's folders are named after this.

    @property
    def folders(self) -> list[str]:
        """`disk_path` as text. It travels as bytes, because a path need not be valid text."""
        return list(map(os.fsdecode, self.disk_path))


def encode(*fields: object) -> bytes:
    return msgspec.msgpack.encode(fields)


def decode(message: bytes) -> list[object]:
    try:
        return msgspec.msgpack.decode(message, type=list[object])
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise StoreError(f"unreadable message: {error}") from None
