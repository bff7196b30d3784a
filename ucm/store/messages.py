"""Each call that a client can make: its arguments, their limits, and the type of its result.

A call travels as `[id, name, arguments...]`, where the name is that of its class in lower case.
The client chooses the id, and later calls refer to a lease or a reservation by it. Any change to a
call needs a new `protocol.VERSION`.

The chunks' bytes never travel in a message. Client and server map the same memory, the *pool*, and
a message names a chunk's *slot* there.

- To load, a client calls `Find` and then `Lease`, copies from the slots, and calls `Release`.
- To save, it calls `Reserve`, copies into the slots, and calls `Commit`.

A *chain* is a list of keys in which each chunk is useless without those before it.
"""

from functools import cache
from typing import Annotated, Generic, TypeVar, get_args

import msgspec
from msgspec import Meta

from ucm.monitor import Series
from ucm.store import accounts, protocol
from ucm.store.catalog import ChunkFilter
from ucm.store.chunk import ALIGNMENT
from ucm.store.generation import Generation
from ucm.store.protocol import DIGEST_BYTES, Count, Key, StoreError

T = TypeVar("T")

Keys = Annotated[list[Key], Meta(max_length=protocol.MAX_KEYS)]
RecalledKeys = Annotated[list[Key], Meta(max_length=protocol.MAX_RECALLED)]
CallIds = Annotated[list[int], Meta(max_length=protocol.MAX_HOLDS)]
Timeout = Annotated[float, Meta(ge=0, le=protocol.MAX_TIMEOUT)]  # A timeout is in seconds.
Awaited = Annotated[str, Meta(max_length=protocol.MAX_AWAITED_LENGTH)]


class Message(msgspec.Struct, array_like=True, tag=str.lower, forbid_unknown_fields=True):
    """The base of all calls. A message that is not also a `Request` gets no reply."""


class Request(Message, Generic[T]):
    """A message that the server answers with a `T`."""


# The calls for loading.


class Find(Request[protocol.Found]):
    """Ask which tier has each key.

    The client may also ask to lease the chunks that are in memory, which saves it a round trip. If
    the result then has any slot, the client must `Release` this call.
    """

    keys: Keys
    # With a timeout, the store first *probes*: it asks the tiers that other stores write to.
    probe_timeout: Timeout | None = None
    lease_from: Count = 0  # The index of the first key that may be leased.
    lease_bytes: Count = 0  # The most bytes of slots to lease. With 0, nothing is leased.


class Locate(Request[bytes | None]):
    """Ask for all tiers of this host that have each key, where `Find` tells only the fastest.

    The result has a byte for each key, with the bit `1 << tier` set for memory and for the disk. It
    is None until the disk has been scanned.
    """

    keys: Keys


class Lease(Request[list[protocol.Slot | None]]):
    """Bring a chain into the pool, and keep it there until `Release`.

    The result comes within the timeout. It has a slot for each key, or None for a chunk that is
    missing, damaged, late or without room.
    """

    keys: Keys
    timeout: Timeout
    probe: bool = False  # Probe for the keys first, which saves the client a round trip.


class Idle(Request[None]):
    """Promise not to touch the slots of these leases until `Use` has allowed it.

    If the client then stalls, the server may take the slots back for other clients.
    """

    calls: CallIds


class Use(Request[bool]):
    """Ask whether the slots of all these idle leases are still right.

    If they are, they stay right until `Release` or the next `Idle`.
    """

    calls: CallIds


class Release(Message):
    """End a lease, abandon a reservation, or stop waiting for a flush."""

    call: int  # The id of the call to end.


# The calls for saving.


class Reserve(Request[protocol.Reserved]):
    """Ask for empty slots for the new chunks of a chain. They last until `Commit` or `Release`."""

    chain: Keys  # This includes the chunks that were saved earlier, which then count as used.
    new: Annotated[list[protocol.NewChunk], Meta(max_length=protocol.MAX_KEYS)]
    urgent: bool  # Another engine waits for these chunks.


class Commit(Message):
    """Tell the store that a reservation's slots have been filled, so it may serve them."""

    call: int  # The id of the `Reserve`.


class Finish(Message):
    """Tell the eviction policy of a request that has ended, once its saves are all committed."""

    chain: Keys
    ends: Keys  # These chunks of the request will not be in its next turn's chain, such as tails.
    reply: int  # The number of tokens that the request generated.
    session: Key | None = None  # A digest of the name of the request's chat or agent, and its salt.


class Flush(Request[bool]):
    """Wait for the writes to the lower tiers. The result is False if they lack some chunk."""


# The calls about the server itself.


class Populate(Request[bool]):
    """Have the server map every page of its pool. The result tells whether that is done yet."""


class Ping(Request[None]):
    """Ask for a sign of life. It also tells the server that the client has not stalled."""


# The calls that follow are handled by the modules in `features/`. These come from engines.


class OnDevice(Message):
    """Tell which chunks vLLM's own cache holds, so that the pool need not keep them too."""

    held: Keys = []
    evicted: Keys = []  # The device no longer holds these.
    emptied: bool = False  # The device has forgotten all that it held.


class Turn(Request[None]):
    """Tell of an ended request as a turn of a chat, so that older turns' tails can be deleted."""

    prompt: Key  # A digest of the prompt, which is the same for a retry.
    passed: Keys  # These are the keys of the `End`s at which the turn before may have stopped.
    ends: Annotated[list[protocol.End], Meta(max_length=protocol.MAX_ENDS)]


class Demand(Request[None]):
    """Tell what an ended request had asked for, so that other sizes' hit rates can be estimated.

    It comes before the request's `Finish`.
    """

    keys: Keys  # These are the whole chunks that could have hit.
    covered: Count  # The number of tokens that those chunks stand for.
    asked: Count  # The number of tokens that the request had asked for.


class Recall(Request[protocol.Recalled]):
    """Ask what the chunk history knows of a prompt that missed, to explain the miss.

    The history then remembers this prompt too.
    """

    lacking: RecalledKeys  # The prompt's lookup did not find these.
    wanted: RecalledKeys  # A repeat of the prompt would need these.
    # These are digests of pieces of the prompt, one after another, each of `DIGEST_BYTES`.
    digests: Annotated[bytes, Meta(max_length=protocol.MAX_RECALLED * DIGEST_BYTES)]
    # This has a byte for each digest, whose bits the history adds to those that it keeps for it.
    marks: Annotated[bytes, Meta(max_length=protocol.MAX_RECALLED)]


class Diverged(Message):
    """Report the token at which prompts have differed from earlier ones, for `ucm status`."""

    divergence: protocol.Divergence


class SavesGivenUp(Message):
    """Tell the history that a request of this engine has ended without all of its saves."""


class PrefillRate(Request[float]):
    """Tell how many tokens a second an engine prefills, or 0 if it has not measured that yet.

    The result is the latest rate that an engine of this kind has told, or 0 if none has.
    """

    kind: Key  # A digest of the engine's model and its number of ranks.
    rate: Annotated[float, Meta(ge=0, le=1e12)]


class Served(Message):
    """Report an engine's traffic since its last such message, for `ucm status`."""

    model: accounts.ModelName
    by_tenant: Annotated[
        dict[accounts.TenantName, accounts.Traffic], Meta(max_length=accounts.MAX_REPORTED)
    ]


class RegisterGeneration(Request[list[Generation]]):
    """Record what an engine's keys stand for.

    The result has the earlier generations of the same model, the latest first.
    """

    generation: Generation


class Invalidate(Request[None]):
    """Report chunks that hold wrong bytes. They are served no more until they are saved again."""

    keys: Keys


class Pin(Message):
    """Read a chain into memory, and keep it from being evicted for some seconds."""

    chain: Keys
    seconds: Annotated[float, Meta(ge=0)]
    # This is a digest of the pin's name and the client's salt, so no other tenant has the same.
    name: Key | None = None


class Unpin(Message):
    """End the pins that have this name."""

    name: Key


class PreferPeer(Message):
    """Name the peer to be asked first for these chunks, if the directory lists it for them."""

    keys: Keys
    address: Annotated[str, Meta(max_length=64)]


class Report(Request[protocol.Reported]):
    """Give the store an engine's counts since its last report, and get the store's own metrics."""

    counts: Annotated[dict[Series, int], Meta(max_length=256)]  # Each goes by its metric's series.


class Awaits(Message):
    """Tell what an engine waits for before its hits and saves work, for `ucm status`."""

    what: Annotated[list[Awaited], Meta(max_length=protocol.MAX_AWAITED)]  # Empty means ready.


class Hosts(Message):
    """Tell of the tiers on each host of an engine that spans several, for `ucm status`."""

    tiers: Annotated[dict[str, protocol.TierStatuses], Meta(max_length=protocol.MAX_HOSTS)]


# These calls come from operators' commands and from `Client`.


class Stats(Request[dict[str, int]]):
    """Ask for sizes and counters, for `Client.stats`."""


class Status(Request[protocol.StoreStatus]):
    """Ask for all that `ucm status` shows."""


class ListAccounts(Request[accounts.Accounts]):
    """Ask for the hits and the bytes of each model and of the largest tenants."""

    tenant: accounts.TenantName | None = None  # List this tenant, and no other.


class Pause(Request[None]):
    """Pause or resume the loads or the saves of all clients."""

    what: protocol.Pausable
    paused: bool


class Resize(Request[str]):
    """Change settings of the running store. None leaves a setting as it is.

    The result is empty, or it says why none of the changes was made.
    """

    cpu_size: Annotated[int, Meta(ge=ALIGNMENT)] | None = None
    disk_size: Annotated[int, Meta(ge=ALIGNMENT)] | None = None
    tenant_share: Annotated[float, Meta(ge=0, le=1)] | None = None
    disk_writes_per_day: Count | None = None


class Erase(Request[protocol.Erased]):
    """Drop the chunks with some labels from memory. The caller deletes those of the lower tiers."""

    choice: ChunkFilter
    pretend: bool  # Only count the chunks.


class Forget(Request[None]):
    """Tell the store that the caller has deleted these chunks from the lower tiers."""

    keys: Keys


class ErasePeers(Request[tuple[int, int]]):
    """Order all stores in the directory to delete some chunks. The result is the order's id."""

    choice: ChunkFilter


class ListPeers(Request[list[protocol.PeerStatus]]):
    """Ask for all stores in the directory of peers, including this one."""


class Drain(Request[protocol.DrainStatus]):
    """Ask how far the store has come with giving its chunks to its peers."""

    start: bool  # Begin with that, unless it is under way.


_BY_NAME = {
    kind.__name__.lower(): kind
    for kind in (*Message.__subclasses__(), *Request.__subclasses__())
    if kind is not Request
}


def encode(call: int, message: Message) -> bytes:
    """Return the bytes that a client sends for a message, with `call` as its id."""
    return protocol.encode(call, type(message).__name__.lower(), *msgspec.structs.astuple(message))


def parse(name: object, arguments: list[object]) -> Message:
    """Check what has arrived against its message's types and limits, or raise StoreError."""
    if not isinstance(name, str) or name not in _BY_NAME:
        raise StoreError("unknown call")
    try:
        return msgspec.convert([name, *arguments], _BY_NAME[name], builtin_types=[bytes])
    except msgspec.ValidationError as error:
        raise StoreError(f"bad arguments to {name}: {error}") from None


def read_result(request: Request[T], result: msgspec.Raw) -> T:
    """Decode the server's answer to a request as the type that the request's class names."""
    decoder: msgspec.msgpack.Decoder[T] = _result_decoder(type(request))
    return decoder.decode(result)


@cache
def _result_decoder(kind: type[Request[T]]) -> msgspec.msgpack.Decoder[T]:
    (result_type,) = get_args(vars(kind)["__orig_bases__"][0])  # This is the T of `Request[T]`.
    return msgspec.msgpack.Decoder(result_type)
