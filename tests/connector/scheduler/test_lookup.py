"""Which hit a lookup chooses, what it leases, and how many messages that takes."""

import math

import pytest

from tests.connector.scheduler.fakes import CHUNK, ROOT, FakeStore, make_layout, make_monitor
from ucm.connector.keys.extra_keys import UNLIMITED, ExtraKeys
from ucm.connector.keys.hashing import Chain
from ucm.connector.layout.chunks import Span
from ucm.connector.scheduler.load.finder import LookupMemo
from ucm.connector.scheduler.load.lookup import LookupLimits, Query
from ucm.connector.scheduler.load.search import Search
from ucm.metrics import MissReason
from ucm.store.chunk import slot_size
from ucm.store.protocol import Tier

TOKENS = 200


class Rig:
    """One prompt, and a store that may have some of it."""

    def __init__(self, *kinds):
        self.layout = make_layout(*kinds)
        self.store = FakeStore(self.layout)
        self.monitor = make_monitor()
        self.chain = Chain(ROOT, range(TOKENS), [], CHUNK, 0)
        self.slot = slot_size(self.layout.longest)

    def put(self, end, tier=Tier.MEMORY, after=0, groups=None):
        """Store what a request needs to resume at `end`."""
        self.store.put(self.chain, self.layout.spans(end, groups, after), tier)

    def begin(self, room=1 << 30, streams=False, prefill_rate=0.0, **changes):
        query = Query(self.chain, ExtraKeys(), TOKENS, 0, UNLIMITED, LookupMemo())
        limits = LookupLimits(room, streams, 1.0, prefill_rate)
        return Search(self.store, self.layout, query._replace(**changes), limits, self.monitor)

    def search(self, **options):
        return finish(self.begin(**options))


def finish(search):
    search.advance(math.inf)
    assert search.done
    return search


@pytest.fixture
def rig():
    return Rig("full")


def test_a_miss_leases_nothing_and_reads_nothing(rig):
    search = rig.search()
    assert (search.hit.end, search.miss, search.stored) == (0, MissReason.ABSENT, 0)
    assert set(rig.store.asked) == {"find"} and not rig.store.leases


@pytest.mark.parametrize("end", [32, 70, 192, 200])
def test_a_hit_in_memory_ends_at_its_last_chunk_or_tail_and_needs_no_further_lease(rig, end):
    rig.put(end)
    search = rig.search()
    assert search.hit.end == end and list(search.hit.slots) == rig.layout.spans(end)
    assert search.stored == end // CHUNK * CHUNK and "lease" not in rig.store.asked
    search.release()
    assert not rig.store.leases


def test_a_hit_ends_before_a_gap(rig):
    rig.put(64)
    rig.put(200, after=96)
    assert rig.search().hit.end == 64


def test_chunks_that_the_device_has_may_be_absent_and_are_not_leased(rig):
    rig.put(32)
    rig.put(200, after=64)
    search = rig.search(num_computed_tokens=64)
    assert search.hit.end == 200 and min(span.start for span in search.hit.slots) == 64
    assert search.stored == 32


def test_a_hit_that_gains_only_a_few_tokens_is_not_looked_for(rig):
    rig.put(200)
    assert rig.search(num_computed_tokens=192).hit.end == 0 and not rig.store.asked


@pytest.mark.parametrize(
    "limit, miss",
    [
        ({"max_load_tokens": 100}, MissReason.NOT_WANTED),
        ({"extra_keys": ExtraKeys(limit=100)}, MissReason.UNKEYABLE),
    ],
)
def test_a_hit_stays_within_the_requests_limits(rig, limit, miss):
    rig.put(200)
    search = rig.search(**limit)
    assert (search.hit.end, search.miss) == (96, miss)


def test_a_hit_does_not_end_within_tokens_that_must_stay_together(rig):
    rig.put(96)
    assert rig.search(extra_keys=ExtraKeys(unbroken=[range(90, 110)])).hit.end == 64


def test_chunks_on_disk_are_read_with_one_lease(rig):
    rig.put(64)
    rig.put(128, Tier.DISK, after=64)
    hit = rig.search().hit
    assert hit.sources == dict.fromkeys(rig.layout.spans(128, after=64), Tier.DISK)
    assert (hit.end, rig.store.asked.count("lease"), len(rig.store.leases)) == (128, 1, 1)


def test_a_damaged_chunk_shortens_the_hit(rig):
    rig.put(128, Tier.DISK)
    rig.store.damaged.add(rig.chain.key(Span(0, 64, 96)))
    search = rig.search()
    assert (search.hit.end, search.miss, search.stored) == (64, MissReason.UNREADABLE, 64)


def test_a_barred_tier_counts_as_absent(rig):
    rig.put(64)
    rig.put(128, Tier.DISK, after=64)
    search = rig.search(barred=frozenset([Tier.DISK]))
    assert (search.hit.end, search.miss) == (64, MissReason.NOT_WANTED)


def test_probes_go_on_for_as_long_as_they_find_chunks(rig):
    rig.put(200, Tier.REMOTE)
    assert rig.search().hit.end == 200 and rig.store.asked.count("probe") > 1


def test_a_miss_takes_one_probe_and_the_requests_next_lookup_none(rig):
    rig.store.put(rig.chain.under(bytes(32)), [Span(0, 0, 32)], Tier.REMOTE)
    memo = LookupMemo()
    for _ in range(2):
        assert rig.search(memo=memo).hit.end == 0
    assert rig.store.asked.count("probe") == 1


@pytest.mark.parametrize("must_load, end", [(False, 64), (True, 128)])
def test_a_read_that_is_slower_than_a_prefill_is_left_out_unless_required(rig, must_load, end):
    rig.put(64)
    rig.put(128, Tier.DISK, after=64)
    rig.store.rates[Tier.DISK] = 64 * 999  # This is 999 tokens a second.
    assert rig.search(prefill_rate=998).hit.end == 128
    search = rig.begin(prefill_rate=1000)
    if must_load:
        search.require_load()
    assert finish(search).hit.end == end
    assert bool(rig.monitor.faults["slow_loads"]) != must_load


def test_a_hit_is_cut_to_the_room_for_leases(rig):
    rig.put(192, Tier.DISK)
    search = rig.search(room=4 * rig.slot)
    assert (search.hit.end, search.miss) == (4 * CHUNK, MissReason.TOO_LARGE)
    assert rig.monitor.faults["shortened_hits"]


def test_a_stream_leases_only_its_first_batch(rig):
    rig.put(192)
    hit = rig.search(room=4 * rig.slot, streams=True).hit
    assert (hit.end, len(hit.slots), len(hit.rest)) == (192, 1, 5)
    assert [len(keys) for keys in rig.store.leases.values()] == [1]


@pytest.mark.parametrize("kind", ["window", "state"])
def test_a_hit_ends_at_the_furthest_window_or_state_that_full_attention_reaches(kind):
    rig = Rig("full", kind)
    rig.put(128, groups=[0])
    for end in (48, 96, 192):
        rig.put(end, groups=[1])
    search = rig.search()
    assert search.hit.end == 96 and list(search.hit.slots) == rig.layout.spans(96)
    assert search.ends[0] > 96 and search.stored == 128


def test_a_lookup_under_another_root_leases_only_what_lengthens_the_hit(rig):
    older = rig.chain.under(bytes(32))
    rig.put(70)
    rig.store.put(older, rig.layout.spans(75))
    lookup = rig.search().lookup_under(older)
    for wait in lookup.run():
        assert wait.awaited.done
    assert (lookup.hit.end, list(lookup.hit.slots)) == (75, [Span(0, 64, 75)])


def test_a_stage_that_raises_costs_neither_the_hit_nor_a_lease(rig):
    def broken():
        yield from search.lookup.finder.lease_key(rig.chain.key(Span(0, 0, 32)))
        raise RuntimeError

    rig.put(100)
    search = rig.begin()
    search.before.append(broken())
    search.after.append(broken())
    assert finish(search).hit.end == 100 and rig.monitor.faults["unexpected_errors"] == 2
    search.release()
    assert not rig.store.leases
