"""Each call that a client can make: its arguments, their limits, and the type of its result.

A call travels as `[id, name, arguments...]`, where the name is that of its class in lower case.
Any change to a call needs a new `protocol.VERSION`.
"""

from functools import cache
from typing import Annotated, Generic, TypeVar, get_args

import msgspec
from msgspec import Meta

from ucm.store import protocol
from ucm.store.catalog import Choice
from ucm.store.chunk import ALIGNMENT
from ucm.store.features.generations.record import Generation
from ucm.store.features.history.table import DIGEST_BYTES
from ucm.store.protocol import Count, Key, StoreError

T = TypeVar("T")

Keys = Annotated[list[Key], Meta(max_length=protocol.MAX_KEYS)]
RecalledKeys = Annotated[list[Key], Meta(max_length=protocol.MAX_RECALLED)]
CallIds = Annotated[list[int], Meta(max_length=protocol.MAX_HOLDS)]
Timeout = Annotated[float, Meta(ge=0, le=protocol.MAX_TIMEOUT)]  # Seconds.
Awaited = Annotated[str, Meta(max_length=protocol.MAX_AWAITED_LENGTH)]


class Message(msgspec.Struct, array_like=True, tag=str.lower, forbid_unknown_fields=True):
    """One that is not also a `Request` gets no reply."""


class Request(Message, Generic[T]):
    """A message that the server answers with a `T`."""


class Find(Request[protocol.Found]):
    """Tell which tier has each key, and lease chunks that are in memory if the client asks so."""

    keys: Keys
    # With a timeout, the store first probes: it asks the tiers that other stores write to.
    probe_timeout: Timeout | None = None
    lease_from: Count = 0  # The index of the first key that may be leased.
    lease_bytes: Count = 0  # The most bytes of slots to lease. With 0, nothing is leased.


class Lease(Request[list[protocol.Slot | None]]):
    """Bring chunks into the pool, and keep them there until `Release`."""

    keys: Keys
    timeout: Timeout
    probe: bool = False  # Probe for the keys first, which saves the client a round trip.


class Idle(Request[None]):
    """The client will not touch what these leases hold, until `Use` has allowed it. Should the
    client fall silent, the server may end them."""

    calls: CallIds


class Use(Request[bool]):
    """Whether the answers to all these idle leases still hold. If so, they hold until `Release`."""

    calls: CallIds


class Reserve(Request[protocol.Reserved]):
    """Slots to fill with the new chunks of a chain, until `Commit` or `Release`."""

    chain: Keys
    new: Annotated[list[protocol.NewChunk], Meta(max_length=protocol.MAX_KEYS)]
    urgent: bool  # Another engine waits for these chunks.


class Commit(Message):
    """A reservation's slots have been filled."""

    call: int


class Release(Message):
    """End a lease, a reservation or the wait for a flush."""

    call: int


class Finish(Message):
    """Tell the eviction policy of a request whose saves have all been committed."""

    chain: Keys
    ends: Keys  # The request's chunks that its next turn's chain will not hold.
    reply: int  # Tokens that the request generated.
    session: Key | None = None  # A digest of the name of its chat or agent, and of its salt.


class Turn(Request[None]):
    """Tell of an ended request as a turn of a chat, whose older tails can then be deleted."""

    prompt: Key  # The same for a retry.
    passed: Keys  # The key of an `End` at each token where the turn before may have had one.
    ends: Annotated[list[protocol.End], Meta(max_length=protocol.MAX_ENDS)]


class Demand(Request[None]):
    """Tell what an ended request had asked for, so that other sizes can be estimated. It comes
    before the request's `Finish`."""

    keys: Keys  # Of the whole chunks that could have hit.
    covered: Count  # The tokens that those stand for.
    asked: Count  # Tokens.


class Recall(Request[protocol.Recalled]):
    """What the history knows of a prompt that missed. It then remembers this one too."""

    lacking: RecalledKeys  # Its lookup did not find these.
    wanted: RecalledKeys  # A repeat of the prompt would need these.
    digests: Annotated[bytes, Meta(max_length=protocol.MAX_RECALLED * DIGEST_BYTES)]
    marks: Annotated[bytes, Meta(max_length=protocol.MAX_RECALLED)]  # To add to each digest's.


class Diverged(Message):
    """For `ucm status`."""

    divergence: protocol.Divergence


class RegisterGeneration(Request[list[Generation]]):
    """Note an engine's generation, and tell of its model's earlier ones, the latest first."""

    generation: Generation


class Invalidate(Request[None]):
    """These chunks hold wrong bytes. Serve them no more, until they have been saved again."""

    keys: Keys


class Pin(Message):
    """Read a chain into memory, and hold it there for a time."""

    chain: Keys
    seconds: Annotated[float, Meta(ge=0)]
    # A digest of the client's name and its salt, so no other tenant has the same.
    name: Key | None = None


class Unpin(Message):
    name: Key


class Locate(Request[bytes | None]):
    """For each key, a bit `1 << tier` for memory and disk. None until the disk has been scanned."""

    keys: Keys


class Report(Request[protocol.Reported]):
    """An engine's counts since its last report, by series, in exchange for the store's."""

    counts: Annotated[dict[str, int], Meta(max_length=256)]


class Awaits(Message):
    """What an engine waits for before its hits and saves work. Empty once it is ready."""

    what: Annotated[list[Awaited], Meta(max_length=protocol.MAX_AWAITED)]


class Hosts(Message):
    """The tiers of each host of an engine that spans several, by the host's label."""

    tiers: Annotated[dict[str, protocol.TierStatuses], Meta(max_length=protocol.MAX_HOSTS)]


class Flush(Request[bool]):
    """Wait for the writes to the lower tiers. False if those could not take every chunk."""


class Populate(Request[bool]):
    """Have the server map all of its pool. True once that is done."""


class Ping(Request[None]):
    """Ask for a sign of life."""


class Stats(Request[dict[str, int]]):
    """Sizes and counters, for `Client.stats`."""


class Status(Request[protocol.StoreStatus]):
    """What `ucm status` shows."""


class Pause(Request[None]):
    what: protocol.Pausable
    paused: bool


class Resize(Request[str]):
    """None leaves a setting as it is. The result says why all was refused, or is empty."""

    cpu_size: Annotated[int, Meta(ge=ALIGNMENT)] | None = None
    disk_size: Annotated[int, Meta(ge=ALIGNMENT)] | None = None
    tenant_share: Annotated[float, Meta(ge=0, le=1)] | None = None
    disk_writes_per_day: Count | None = None


class Erase(Request[protocol.Erased]):
    """Drop chunks from memory."""

    choice: Choice
    pretend: bool  # Only count them.


class Forget(Request[None]):
    """These chunks have been deleted from the lower tiers."""

    keys: Keys


_BY_NAME = {
    kind.__name__.lower(): kind
    for kind in (*Message.__subclasses__(), *Request.__subclasses__())
    if kind is not Request
}


def encode(call: int, message: Message) -> bytes:
    return protocol.encode(call, type(message).__name__.lower(), *msgspec.structs.astuple(message))


def parse(name: object, arguments: list[object]) -> Message:
    """Check what has arrived against its message's types and limits."""
    if not isinstance(name, str) or name not in _BY_NAME:
        raise StoreError("unknown call")
    try:
        return msgspec.convert([name, *arguments], _BY_NAME[name], builtin_types=[bytes])
    except msgspec.ValidationError as error:
        raise StoreError(f"bad arguments to {name}: {error}") from None


def read_result(request: Request[T], result: msgspec.Raw) -> T:
    decoder: msgspec.msgpack.Decoder[T] = _result_decoder(type(request))
    return decoder.decode(result)


@cache
def _result_decoder(kind: type[Request[T]]) -> msgspec.msgpack.Decoder[T]:
    (result_type,) = get_args(vars(kind)["__orig_bases__"][0])  # The T of its `Request[T]`.
    return msgspec.msgpack.Decoder(result_type)
