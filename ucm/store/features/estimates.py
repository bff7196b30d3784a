"""Estimates the hit rate at other sizes, by running small models of the tiers on a sample of keys.

A model that is told of one key in n, and has 1/n of the room, misses about as often as the real
tier would (Waldspurger et al., ATC 2017). Misses are counted and not hits, because a hot key such
as a system prompt's would sway the hits by being in the sample or out of it.
"""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from ucm import runtime
from ucm.store.core.eviction.levels import LevelledLru, Worths, levels_of, place_of
from ucm.store.core.eviction.policy import Policy, Run

TIMES = (0.5, 1, 2, 4)  # The sizes that are modelled, as multiples of the real one.
MEMORY_SAMPLE = 500  # About so many chunks are in the model of the real size, if it holds more.
DISK_SAMPLE = 4000
HALF_LIFE = 6 * 3600  # Seconds after which a request counts half.


Model = TypeVar("Model")


class _Memory:
    def __init__(self, capacity: int, times: float, share: float) -> None:
        self.kept: dict[bytes, int] = {}  # With their bytes.
        self._room, self._used = capacity * times * share, 0
        # Lessons take the server's time. So these are rare, and each model has them at other times.
        self._policy: Policy[bytes] = Policy(share, patience=0.25 + times / 25)

    def use(
        self, chain: list[bytes], ends: list[bytes], reply: int, sizes: dict[bytes, int]
    ) -> list[Run[bytes]]:
        self._used += sum(size - self.kept.get(key, 0) for key, size in sizes.items())
        self.kept |= sizes
        count = int(len(self.kept) * self._room / max(self._used, self._room))
        runs = self._policy.use(chain, reply, count, ends)
        while self._used > self._room:
            self._used -= self.kept.pop(self._policy.evict() or next(iter(self.kept)), 0)
        return runs


class _Disk:
    def __init__(self, capacity: int, times: float, share: float, worths: Worths[bytes]) -> None:
        self.kept: dict[bytes, int] = {}
        self._room, self._used = capacity * times * share, 0
        self._order = LevelledLru(worths)

    def use(self, levels: dict[bytes, int], sizes: dict[bytes, int], now: int) -> None:
        self._used += sum(sizes[key] - self.kept.get(key, 0) for key in levels)
        self.kept |= {key: sizes[key] for key in levels}
        self._order.use(levels, now)
        while self._used > self._room:
            self._used -= self.kept.pop(self._order.evict(now))


class _Models(Generic[Model]):
    """Of one tier, at each of the sizes."""

    def __init__(self, make: Callable[[float], Model], share: float) -> None:
        self.share, self._below = share, min(int(share * 2**64), 2**64 - 1).to_bytes(8, "big")
        self.by_times = {times: make(times) for times in TIMES}

    def sample(self, keys: Iterable[bytes]) -> list[bytes]:
        return [key for key in keys if key < self._below]  # Keys begin with a hash.


class Curve:
    def __init__(self, cpu_size: int, disk_size: int) -> None:
        self._cpu_size, self._disk_size = cpu_size, disk_size
        # Made once the size of a chunk is known.
        self._memory: _Models[_Memory] | None = None
        self._disk: _Models[_Disk] | None = None
        self._worths, self._requests = Worths(place_of), 0
        self._chunk_size = 0  # For which the samples were chosen.
        self._asked = self._covered = 0.0  # Tokens, as the next.
        self._missed: dict[tuple[str, float], float] = {}
        self._decayed_at = runtime.now()

    def ask(self, keys: list[bytes], covered: int, asked: int) -> None:
        """Takes the fields of `messages.Demand`."""
        left = 0.5 ** ((runtime.now() - self._decayed_at) / HALF_LIFE)
        self._decayed_at = runtime.now()
        self._asked = self._asked * left + asked
        self._covered = self._covered * left + covered * bool(keys and self._memory)
        for name, models in (("memory", self._memory), ("disk", self._disk)):
            if not (models and self._memory):
                break
            sampled = models.sample(keys)
            if name == "disk":  # Behind memory at its real size, whose sample is no smaller.
                sampled = [key for key in sampled if key not in self._memory.by_times[1].kept]
            for times, model in models.by_times.items():
                count = sum(key not in model.kept for key in sampled) / models.share
                earlier = self._missed.get((name, times), 0.0) * left
                self._missed[name, times] = earlier + count * covered / max(len(keys), 1)

    def use(
        self, chain: list[bytes], ends: list[bytes], reply: int, size_of: Callable[[bytes], int]
    ) -> None:
        """Takes the fields of `messages.Finish`, and what tells a chunk's bytes if it is stored."""
        size = size_of(chain[0]) if chain else 0
        # A sample that was chosen for far larger chunks would grow too large.
        if size and (not self._memory or size < self._chunk_size / 4):
            self._begin(size)
        self._requests += 1
        if not (memory := self._memory):
            return
        chain, ends = memory.sample(chain), memory.sample(ends)
        if not (sizes := {key: size_of(key) or self._chunk_size for key in (*chain, *ends)}):
            return
        runs = {
            times: each.use(chain, ends, reply, sizes) for times, each in memory.by_times.items()
        }
        if disk := self._disk:
            graded = levels_of(runs[1])
            levels = {key: graded[key] for key in disk.sample(graded)}
            self._worths.use(levels, self._requests, DISK_SAMPLE)
            for model in disk.by_times.values():
                model.use(levels, sizes, self._requests)

    def rates(self) -> dict[str, dict[str, float]]:
        """Memory's are for its hits alone, and the disk's for both tiers together."""
        rates: dict[str, dict[str, float]] = {}
        for (name, times), missed in self._missed.items() if self._asked else ():
            rate = max(self._covered - missed, 0.0) / self._asked
            rates.setdefault(name, {})[f"{times:g}"] = round(rate, 4)
        return rates

    def _begin(self, chunk_size: int) -> None:
        self._chunk_size = chunk_size
        share = min(MEMORY_SAMPLE * chunk_size / self._cpu_size, 1.0)
        self._memory = _Models(lambda times: _Memory(self._cpu_size, times, share), share)
        if size := self._disk_size:
            less = min(DISK_SAMPLE * chunk_size / size, share)
            self._disk = _Models(lambda times: _Disk(size, times, less, self._worths), less)
