"""Estimates the hit rate at other sizes, by running small models of the tiers on a sample of keys.

A model that is told of one key in n, and has 1/n of the room, misses about as often as the real
tier would (Waldspurger et al., ATC 2017). Misses are counted and not hits, because a hot key such
as a system prompt's would sway the hits by being in the sample or out of it.
"""

from collections.abc import Callable, Iterable

from ucm import runtime
from ucm.store import messages
from ucm.store.config import Tiers
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.eviction.history import Run, UseHistory
from ucm.store.core.eviction.order import EvictionOrder
from ucm.store.core.hooks import Gauges
from ucm.store.core.session import IncomingCall
from ucm.store.protocol import StoreStatus

TIMES = (0.5, 1, 2, 4)  # The sizes that are modelled, as multiples of the real one.
# The model of a tier's real size holds about so many chunks, if the tier holds more.
MEMORY_SAMPLE = 500
DISK_SAMPLE = 4000
HALF_LIFE = 6 * 3600  # A request counts half after so many seconds.


class HitRateEstimates:
    """Handles `messages.Demand`, and reports the hit rates that other sizes would have."""

    def __init__(self, store: Dispatcher) -> None:
        self._cache = store.cache
        self._disk = store.disk
        self._sizes = _sizes_of(store.tiers)
        self._curve = Curve(*self._sizes)
        store.register(messages.Demand, self._demand)
        store.hooks.finish.add(self._finished)
        store.hooks.resize.add(self._resized)
        store.hooks.status.add(self._describe)
        store.hooks.gauges.add(self._add_gauges)

    def _demand(self, call: IncomingCall, message: messages.Demand) -> None:
        self._curve.ask(message.keys, message.covered, message.asked)
        call.reply(None)

    def _finished(self, request: messages.Finish) -> None:
        size_of = self._cache.size_of
        now = runtime.now()
        self._curve.use(request.chain, request.ends, request.reply, size_of, now, self._file_size)

    def _file_size(self, key: bytes, slot_bytes: int) -> int:
        """Return the bytes of a chunk's file, or those that it would probably have."""
        assert self._disk
        size = None if self._disk.is_writing(key) else self._disk.index.size(key)
        return size or round(slot_bytes * self._disk.stored_fraction)

    def _resized(self, tiers: Tiers) -> None:
        if _sizes_of(tiers) != self._sizes:
            self._sizes = _sizes_of(tiers)
            self._curve = Curve(*self._sizes)

    def _describe(self, status: StoreStatus) -> None:
        status.estimated_hit_rates = self._curve.rates()

    def _add_gauges(self, gauges: Gauges) -> None:
        for tier, rates in self._curve.rates().items():
            for times, rate in rates.items():
                gauges["estimated_hit_rate", tier, times] = rate


def _sizes_of(tiers: Tiers) -> tuple[int, int]:
    """Return the bytes of memory and of the disk."""
    return tiers.cpu_size, tiers.disk_size if tiers.disk_path else 0


class _TierModel:
    """One tier at one size. It holds only the sampled keys, in `room` bytes."""

    def __init__(self, history: UseHistory[bytes], room: float) -> None:
        self.kept: dict[bytes, int] = {}  # This has each key's bytes, least recently used first.
        self._order = EvictionOrder(history)
        self._free = room

    def use(self, runs: list[Run[bytes]], sizes: dict[bytes, int], now: float) -> None:
        for key, size in sizes.items():
            self._free += self.kept.pop(key, 0) - size
            self.kept[key] = size
        self._order.add(runs)
        while self._free < 0 and self.kept:
            oldest = next(iter(self.kept))
            victim = self._order.pop(now) if self._order.ranks(oldest) else oldest
            self._free += self.kept.pop(victim or oldest, 0)


class _SampledTier:
    """The models of one tier of `capacity` bytes, which are told of a `fraction` of all keys."""

    def __init__(self, capacity: int, fraction: float) -> None:
        self.fraction = fraction
        self._below = min(int(fraction * 2**64), 2**64 - 1).to_bytes(8, "big")
        self._history: UseHistory[bytes] = UseHistory(fraction)
        room = capacity * fraction
        self.by_times = {times: _TierModel(self._history, room * times) for times in TIMES}

    def sample(self, keys: Iterable[bytes]) -> list[bytes]:
        return [key for key in keys if key < self._below]  # Keys begin with a hash.

    def use(
        self,
        chain: list[bytes],
        ends: list[bytes],
        reply: int,
        size_of: Callable[[bytes], int],
        now: float,
    ) -> None:
        chain = self.sample(chain)
        ends = self.sample(ends)
        if not (chain or ends):
            return
        sizes = {key: size_of(key) for key in reversed([*chain, *ends])}
        runs = self._history.use(chain, ends, reply, now, len(self.by_times[max(TIMES)].kept))
        for model in self.by_times.values():
            model.use(runs, sizes, now)


class Curve:
    """The estimated hit rates of a store with so many bytes of memory and of disk."""

    def __init__(self, cpu_size: int, disk_size: int) -> None:
        self._cpu_size = cpu_size
        self._disk_size = disk_size
        self._tiers: dict[str, _SampledTier] = {}  # They are made once a chunk's size is known.
        self._chunk_size = 0  # The samples were chosen for chunks of so many bytes.
        # These three count tokens, and decay with `HALF_LIFE`.
        self._asked = 0.0
        self._covered = 0.0  # The asked tokens that lay in whole chunks, and so could have hit.
        self._missed: dict[tuple[str, float], float] = {}  # By tier and multiple of its size.
        self._decayed_at = runtime.now()

    def ask(self, keys: list[bytes], covered: int, asked: int) -> None:
        """Count what a request would have missed. Takes the fields of `messages.Demand`."""
        left = 0.5 ** ((runtime.now() - self._decayed_at) / HALF_LIFE)
        self._decayed_at = runtime.now()
        self._asked = self._asked * left + asked
        self._covered *= left
        if keys and self._tiers:
            self._covered += covered
        for name, tier in self._tiers.items():
            sampled = tier.sample(keys)
            if (
                name == "disk"
            ):  # It lies behind memory at its real size, whose sample is no smaller.
                in_memory = self._tiers["memory"].by_times[1].kept
                sampled = [key for key in sampled if key not in in_memory]
            for times, model in tier.by_times.items():
                count = sum(key not in model.kept for key in sampled) / tier.fraction
                earlier = self._missed.get((name, times), 0.0) * left
                self._missed[name, times] = earlier + count * covered / max(len(keys), 1)

    def use(
        self,
        chain: list[bytes],
        ends: list[bytes],
        reply: int,
        size_of: Callable[[bytes], int],
        now: float,
        file_size: Callable[[bytes, int], int] = lambda key, slot_bytes: slot_bytes,
    ) -> None:
        """Save a request in the models. Takes the fields of `messages.Finish`.

        `size_of` gives the bytes of a chunk's slot, or 0 if it is not stored. `file_size` turns
        those into its bytes on the disk, where it may be compressed.
        """

        def in_memory(key: bytes) -> int:
            return size_of(key) or self._chunk_size

        def on_disk(key: bytes) -> int:
            return file_size(key, in_memory(key))

        size = size_of(chain[0]) if chain else 0
        # A sample that was chosen for far larger chunks would grow too large.
        if size and (not self._tiers or size < self._chunk_size / 4):
            self._begin(size)
        for name, tier in self._tiers.items():
            tier.use(chain, ends, reply, on_disk if name == "disk" else in_memory, now)

    def rates(self) -> dict[str, dict[str, float]]:
        """Memory's rates are for its hits alone, and the disk's for both tiers together."""
        rates: dict[str, dict[str, float]] = {}
        if self._asked:
            for name, times in self._missed:
                rate = max(self._covered - self._least_missed(name, times), 0.0) / self._asked
                rates.setdefault(name, {})[f"{times:g}"] = round(rate, 4)
        return rates

    def _least_missed(self, name: str, times: float) -> float:
        """Return the missed tokens of a model, or of any with less room that has missed fewer.

        The tiers' samples differ, so by chance more room could seem to hit less.
        """
        smaller = [(name, each) for each in TIMES if each <= times]
        if name == "disk":
            room = max(times * self._disk_size, self._cpu_size)
            smaller += [("memory", each) for each in TIMES if each * self._cpu_size <= room]
        return min(self._missed[model] for model in smaller)

    def _begin(self, chunk_size: int) -> None:
        self._chunk_size = chunk_size
        fraction = min(MEMORY_SAMPLE * chunk_size / self._cpu_size, 1.0)
        self._tiers = {"memory": _SampledTier(self._cpu_size, fraction)}
        if self._disk_size:
            fraction = min(DISK_SAMPLE * chunk_size / self._disk_size, fraction)
            self._tiers["disk"] = _SampledTier(self._disk_size, fraction)
