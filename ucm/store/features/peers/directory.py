"""The directory in Valkey. Each method blocks, and takes one round trip.

All names start with `ucm/peers/VERSION/`, and all expire:

- `cards` is a hash with each store's `Card`, and `beats` has the time of its last heartbeat.
- `orders` is a stream of what every store must do, such as to erase a tenant's chunks.
- `FOLDER/KEY` is a chunk's entry: its slot's size, and the ids of the last stores to announce it.
"""

import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from ucm.store.features.peers.wire import ID_BYTES, VERSION, AnyOrder, Card

PREFIX = f"ucm/peers/{VERSION}/"
TIMEOUT = 2.0  # No call waits longer than this many seconds for a sign of life.
LIVE_SECONDS = 5  # A store whose last heartbeat is older than this is asked for no chunk.
LISTED_SECONDS = 3600  # A silent store stays listed this long, so that a missed order shows.
ENTRY_SECONDS = 9000  # A chunk's entry expires unless it is announced again within this time.
MAX_HOLDERS = 3  # An entry names this many stores.
MAX_ORDERS = 4096
ORDER_SECONDS = 7 * 86400  # An order is kept for this long.
ORDERS_PER_BEAT = 64
NAME_BYTES = 16  # An entry's name has this much of the key. The chunk's header has all of it.
SIZE_BYTES = 8

OrderId = tuple[int, int]  # The directory's time in ms, and a counter.

_COMMON = f"""
local cards, beats, orders = '{PREFIX}cards', '{PREFIX}beats', '{PREFIX}orders'
local function now_us()
    local time = redis.call('TIME')
    return time[1] * 1000000 + time[2]
end
local function each_name(folder, packed)
    local names = {{}}
    for at = 1, #packed, {NAME_BYTES} do
        names[#names + 1] = folder .. packed:sub(at, at + {NAME_BYTES - 1})
    end
    return names
end
"""

_BEAT = f"""{_COMMON}
local id, card, cursor = ARGV[1], ARGV[2], ARGV[3]
local now = now_us()
local before = tonumber(redis.call('ZSCORE', beats, id)) or 0
if card ~= '' then
    redis.call('HSET', cards, id, card)
    redis.call('ZADD', beats, now, id)
end
local gone = redis.call('ZRANGEBYSCORE', beats, 0, now - {LISTED_SECONDS}e6, 'LIMIT', 0, 16)
for _, other in ipairs(gone) do
    redis.call('HDEL', cards, other)
    redis.call('ZREM', beats, other)
end
redis.call('EXPIRE', cards, {LISTED_SECONDS})
redis.call('EXPIRE', beats, {LISTED_SECONDS})
local live = redis.call('ZCOUNT', beats, now - {LIVE_SECONDS}e6, '+inf')
redis.call('XTRIM', orders, 'MINID', string.format('%.0f', now / 1000 - {ORDER_SECONDS}e3))
local news = redis.call('XRANGE', orders, '(' .. cursor, '+', 'COUNT', {ORDERS_PER_BEAT})
return {{before, now, live, news}}
"""

# This returns the position and value of each entry that is there, and the live holders' cards.
_LOOK_UP = f"""{_COMMON}
local oldest = now_us() - {LIVE_SECONDS}e6
local entries, holders, seen = {{}}, {{}}, {{}}
for position, entry in ipairs(redis.call('MGET', unpack(each_name(ARGV[1], ARGV[2])))) do
    if entry then
        entries[#entries + 1] = {{position - 1, entry}}
        for at = {SIZE_BYTES + 1}, #entry, {ID_BYTES} do
            local id = entry:sub(at, at + {ID_BYTES - 1})
            if not seen[id] and (tonumber(redis.call('ZSCORE', beats, id)) or 0) >= oldest then
                holders[#holders + 1] = {{id, redis.call('HGET', cards, id) or ''}}
            end
            seen[id] = true
        end
    end
end
return {{entries, holders}}
"""

# A size of 0 takes the store out of an entry. Any other puts it first.
_UPDATE = f"""{_COMMON}
local id, sizes = ARGV[3], ARGV[4]
for position, name in ipairs(each_name(ARGV[1], ARGV[2])) do
    local size = sizes:sub((position - 1) * {SIZE_BYTES} + 1, position * {SIZE_BYTES})
    local entry = redis.call('GET', name) or ''
    local others = ''
    for at = {SIZE_BYTES + 1}, #entry, {ID_BYTES} do
        local holder = entry:sub(at, at + {ID_BYTES - 1})
        if holder ~= id then others = others .. holder end
    end
    if size ~= string.rep('\\0', {SIZE_BYTES}) then
        local holders = (id .. others):sub(1, {MAX_HOLDERS * ID_BYTES})
        redis.call('SET', name, size .. holders, 'EX', {ENTRY_SECONDS})
    elseif others == '' then
        redis.call('DEL', name)
    else
        redis.call('SET', name, entry:sub(1, {SIZE_BYTES}) .. others, 'KEEPTTL')
    end
end
"""


class Beat(NamedTuple):
    """The directory's answer to a heartbeat. Times are by its clock, in microseconds."""

    previous_us: int  # The last heartbeat that it had from this store, or 0.
    now_us: int
    live_stores: int  # This includes the store that asks.
    orders: list[tuple[OrderId, AnyOrder | None]]  # None stands for one that cannot be read.


class Holding(NamedTuple):
    """Who has a chunk."""

    size: int  # The bytes of the chunk's slot.
    holders: list[Card]  # The live peers that have it. The latest to announce it comes first.


class Listed(NamedTuple):
    """One store in the directory."""

    card: Card
    silent_seconds: float


class Directory:
    """The directory at `url`, for the store `own_id`, whose chunks have the format `folder`."""

    def __init__(self, url: str, own_id: bytes, folder: str) -> None:
        self._url = url
        self._id = own_id
        self._folder = f"{PREFIX}{folder}/"
        self._connecting = threading.Lock()
        self._client: Any = None

    def beat(self, card: Card | None, cursor: OrderId) -> Beat:
        """Get the orders after `cursor`. With a `card`, also say that this store serves."""
        encoded = msgspec.msgpack.encode(card) if card else b""
        before, now, live, news = self._run(_BEAT, self._id, encoded, "{}-{}".format(*cursor))
        orders = [(_order_id(name), _decode(fields[-1], AnyOrder)) for name, fields in news]
        return Beat(before, now, live, orders)

    def look_up(self, keys: Sequence[bytes]) -> dict[bytes, Holding]:
        """Return who has each chunk. A chunk that no live peer has is left out."""
        entries, listed = self._run(_LOOK_UP, self._folder, _pack_names(keys))
        cards = {holder: _decode(card, Card) for holder, card in listed if holder != self._id}
        found = {}
        for position, entry in entries:
            ids = (entry[at : at + ID_BYTES] for at in range(SIZE_BYTES, len(entry), ID_BYTES))
            holders = list(filter(None, map(cards.get, ids)))
            if holders:
                size = int.from_bytes(entry[:SIZE_BYTES], "little")
                found[keys[position]] = Holding(size, holders)
        return found

    def update(self, sizes: dict[bytes, int]) -> None:
        """Announce that this store has these chunks. A size of 0 says that it has one no more."""
        packed = b"".join(size.to_bytes(SIZE_BYTES, "little") for size in sizes.values())
        self._run(_UPDATE, self._folder, _pack_names(list(sizes)), self._id, packed)

    def publish(self, order: AnyOrder) -> OrderId:
        """Leave an order for all stores, including this one."""
        fields = {"order": msgspec.msgpack.encode(order)}
        batch = self._connect().pipeline(transaction=False)
        batch.xadd(f"{PREFIX}orders", fields, maxlen=MAX_ORDERS, approximate=False)
        batch.expire(f"{PREFIX}orders", ORDER_SECONDS)
        return _order_id(batch.execute()[0])

    def list_stores(self) -> dict[bytes, Listed]:
        """Return all stores by their ids, also this one and those that have fallen silent."""
        batch = self._connect().pipeline(transaction=False)
        batch.hgetall(f"{PREFIX}cards")
        batch.zrange(f"{PREFIX}beats", 0, -1, withscores=True)
        batch.time()
        cards, beats, (seconds, microseconds) = batch.execute()
        stores = {}
        for store_id, beat_us in beats:
            card = _decode(cards.get(store_id, b""), Card)
            if card:
                stores[store_id] = Listed(card, seconds + (microseconds - beat_us) / 1e6)
        return stores

    def leave(self) -> None:
        """Take this store off the list. Its chunks' entries then count for nothing, and expire."""
        batch = self._connect().pipeline(transaction=False)
        batch.zrem(f"{PREFIX}beats", self._id)
        batch.hdel(f"{PREFIX}cards", self._id)
        batch.execute()

    def _run(self, script: str, *arguments: object) -> Any:
        client = self._connect()
        return client.register_script(script)(args=arguments)

    def _connect(self) -> Any:
        from valkey import Valkey  # Only the extra has this library.

        with self._connecting:
            if not self._client:
                self._client = Valkey.from_url(
                    self._url,
                    socket_timeout=TIMEOUT,
                    socket_connect_timeout=TIMEOUT,
                    password=os.environ.get("VALKEYCLI_AUTH") or os.environ.get("REDISCLI_AUTH"),
                )
            return self._client

    def reconnect(self) -> None:
        """Have the next call connect anew, because another server may have taken over."""
        self._client = None


def _pack_names(keys: Sequence[bytes]) -> bytes:
    """One argument for all names takes the library far less time than one for each."""
    return b"".join([key[:NAME_BYTES] for key in keys])


def _order_id(name: bytes) -> OrderId:
    milliseconds, counter = name.split(b"-")
    return int(milliseconds), int(counter)


def _decode(data: bytes, kind: Any) -> Any:
    """Return what a store has left in the directory, or None if that cannot be read."""
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, ValueError):
        return None
