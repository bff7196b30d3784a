"""What clients and the server say to each other; docs/formats.md lists the messages."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack

from ucm.store.chunk import KEY_BYTES, MAX_DESCRIPTION_BYTES

VERSION = 1

MAX_MESSAGE_BYTES = 16 << 20
MAX_KEYS = 1 << 16  # In one message.
MAX_HOLDS = 8192  # Leases, reservations and unanswered calls of one session.
MAX_TIMEOUT = 600.0
LEASE_SHARE = 0.75  # Of the pool. The rest keeps saves moving.

ABSENT, MEMORY, DISK, REMOTE = range(4)  # Tiers, from the fastest.
TIER_NAMES = {MEMORY: "memory", DISK: "disk", REMOTE: "remote"}
PAUSABLE = ("loads", "saves")
STORED = -1  # In place of an offset: the store has this chunk already.


class StoreError(Exception):
    """The store did not answer, or refused a call."""


class Slot(NamedTuple):
    offset: int  # Of the payload, in the pool.
    length: int
    tier: int  # Where the chunk came from.


class Found(NamedTuple):
    tiers: bytes  # One for each key.
    rates: list[float]  # Bytes per second, by tier. 0 if unknown.
    probes: int  # How many keys one `probe` should ask about. 0 if it could find no more.
    # Whether the tier through which engines would hand chunks over is in order.
    readable: bool
    writable: bool
    paused: bool = False


class NewChunk(NamedTuple):
    key: bytes
    length: int
    description: bytes  # A msgpack map, for the header.


def _is_key(value: Any) -> bool:
    return isinstance(value, bytes) and len(value) == KEY_BYTES


def _is_keys(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_key, value))


def _is_timeout(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value <= MAX_TIMEOUT


def _is_id(value: Any) -> bool:
    return isinstance(value, int)


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool)


def _is_seconds(value: Any) -> bool:
    return isinstance(value, int | float) and value >= 0


def _is_counts(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(series, str) and isinstance(count, int) for series, count in value.items()
    )


def _is_choice(value: Any) -> bool:
    match value:
        case [str() | None, str() | None, str() | None, int() | None]:
            return True
    return False


def _is_pausable(value: Any) -> bool:
    return value in PAUSABLE


def _is_new_chunk(value: Any) -> bool:
    match value:
        case [key, int(length), bytes(description)]:
            return _is_key(key) and length >= 0 and len(description) <= MAX_DESCRIPTION_BYTES
    return False


def _is_new_chunks(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_new_chunk, value))


ARGUMENTS: dict[str, tuple[Callable[[Any], bool], ...]] = {
    "ping": (),
    "populate": (),
    "stats": (),
    "flush": (),
    "find": (_is_keys,),
    "probe": (_is_keys, _is_timeout),
    "lease": (_is_keys, _is_timeout),
    "reserve": (_is_keys, _is_new_chunks, _is_flag),
    "finish": (_is_keys, _is_keys, _is_id),
    "commit": (_is_id,),
    "release": (_is_id,),
    "pin": (_is_keys, _is_seconds),
    "locate": (_is_keys,),
    "report": (_is_counts,),
    "status": (),
    "pause": (_is_pausable, _is_flag),
    "erase": (_is_choice, _is_flag),
    "forget": (_is_keys,),
}


def encode(*fields: object) -> bytes:
    packed: bytes = msgpack.packb(fields)
    return packed


def decode(message: bytes) -> Any:
    try:
        return msgpack.unpackb(message, max_array_len=MAX_KEYS, max_map_len=256)
    except (ValueError, TypeError) as error:
        raise StoreError(f"unreadable message: {error}") from None


def check_call(name: object, arguments: list[Any]) -> str:
    if not isinstance(name, str) or name not in ARGUMENTS:
        raise StoreError("unknown call")
    checks = ARGUMENTS[name]
    if len(arguments) != len(checks) or not all(
        c(a) for c, a in zip(checks, arguments, strict=True)
    ):
        raise StoreError(f"bad arguments to {name}")
    return name
