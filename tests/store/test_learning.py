"""What the policy has learned orders the disk too, and outlasts a restart."""

import os

import pytest
from msgspec import msgpack

from tests.store.simulated import SLOT
from ucm.store.core.disk.files import ChunkFiles
from ucm.store.core.eviction.history import UseHistory
from ucm.store.features.saved_policy import SavedPolicy
from ucm.store.protocol import Tier

# The start of what release 0.1.0 kept in this file: two models, each with outcomes and a curve.
OLD_POLICY = msgpack.encode([{"outcomes": [], "curve": [0.0] * 72, "factors": [{}] * 8}] * 2)


def chats(store, numbers):
    """One prompt in four has a short reply, and is sent again 24 requests later. The others never
    are. Returns the share of those that hit. LRU would need room for 60 chunks."""
    hits = []
    for number in numbers:
        store.world.run_for(1)
        store.request(f"{number}", 2, reply=900 if number % 4 else 3)
        if number % 4 == 0 and number >= numbers[0] + 24:
            hits.append("-" not in store.tiers_of(f"{number - 24}", 2))
            store.request(f"{number - 24}", 2, reply=900)
    return sum(hits) / len(hits)


@pytest.mark.slow
def test_the_disk_keeps_what_comes_back_also_after_a_restart(store, tmp_path):
    both = store(pool=4, disk=36)
    assert chats(both, range(40)) == 0
    chats(both, range(100, 400))
    both.world.server.service.feature(SavedPolicy).file.write()
    both.restart()
    assert chats(both, range(1000, 1060)) > 0.5
    for damage in (b"", (tmp_path / "v1/policy").read_bytes()[:-9], OLD_POLICY):
        (tmp_path / "v1/policy").write_bytes(damage)
        both.restart()
        both.request("after", 2)
        assert both.tiers_of("after", 2) == "mm"
        assert not both.world.server.service.monitor.faults
    assert chats(both, range(2000, 2040)) == 0


def test_files_from_before_a_restart_go_first_in_their_order_of_use(store, tmp_path):
    """Release 0.1.0 put a level into each time, in steps of 100 ns that are 1,600 ns apart."""
    both = store(pool=4, disk=36)
    both.request("newer", 3)
    both.request("older", 3)
    files = ChunkFiles([str(tmp_path)])
    both.restart()
    for number, key in enumerate(both.chain("older", 3)):
        stamp = 1_700_000_000_000_000_000 - 1600 * number + 700 * number
        os.utime(files.path(key), ns=(stamp, stamp))
    both.restart()
    both.request("after", 3)
    disk = both.cache.lower[Tier.DISK]
    victims = disk.index.evict(9 * SLOT, lambda _: False, disk.evictor.victims(None))
    expected = [key for name in ("older", "newer", "after") for key in both.chain(name, 3)[::-1]]
    assert [key for key, _ in victims] == expected


def test_a_session_tells_of_a_return_where_the_prompt_does_not():
    """Agents that have begun afresh, as from a summary, come back. Other new prompts do not."""
    history = UseHistory()
    grades = {}
    for number in range(3000):
        session = number % 50 if number % 2 else f"once {number}"
        (run,) = history.use([(number, n) for n in range(4)], [], 9, number, 100, session)
        grades[number % 2] = history.grade(run)
        if number % 2 and number > 10:
            history.use([(number - 10, n) for n in range(4)], [], 9, number, 100)
    assert grades[1] > grades[0] + 3
