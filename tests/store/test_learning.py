"""What the policy has learned orders the disk too, and outlasts a restart."""

import os

import pytest

from tests.store.simulated import SLOT
from ucm.store.core.disk.files import ChunkFiles
from ucm.store.core.eviction import levels
from ucm.store.core.eviction.levels import UNGRADED
from ucm.store.core.eviction.policy import Origin, Policy
from ucm.store.protocol import Tier


def chats(store, numbers):
    """One prompt in four has a short reply, and is sent again 24 requests later. The others never
    are. Returns the share of those that hit. LRU would need room for 60 chunks."""
    hits = []
    for number in numbers:
        store.request(f"{number}", 2, reply=900 if number % 4 else 3)
        if number % 4 == 0 and number >= numbers[0] + 24:
            hits.append("-" not in store.tiers_of(f"{number - 24}", 2))
            store.request(f"{number - 24}", 2, reply=900)
    return sum(hits) / len(hits)


@pytest.mark.slow
def test_the_disk_keeps_what_comes_back_also_after_a_restart(store, tmp_path, monkeypatch):
    monkeypatch.setattr(levels, "LESSON", 100)
    both = store(pool=4, disk=36)
    assert chats(both, range(60)) == 0
    chats(both, range(100, 700))
    both.world.server.service._learned.write()
    both.restart()
    assert chats(both, range(1000, 1060)) > 0.5
    for damage in (b"", (tmp_path / "v1/policy").read_bytes()[:-9], b"\x92\x80\x80"):
        (tmp_path / "v1/policy").write_bytes(damage)
        both.restart()
        both.request("after", 2)
        assert both.tiers_of("after", 2) == "mm"
    assert chats(both, range(2000, 2060)) == 0


def test_a_files_time_tells_its_level_and_an_older_releases_tells_none(store, tmp_path):
    both = store(pool=4, disk=36)
    both.request("graded", 3)
    both.save("ungraded", 3)
    both.request("older", 3)
    for number, key in enumerate(both.chain("older", 3)):
        stamp = 1_700_000_000_123_456_789 - 100 * number
        os.utime(ChunkFiles([str(tmp_path)]).path(key), ns=(stamp, stamp))
    both.restart()
    both.world.run_for(1)
    index = both.cache.lower[Tier.DISK]._index
    assert [index.levels(both.chain(name, 3)) for name in ("graded", "ungraded", "older")] == [
        [level] * 3 for level in (levels.USUAL, UNGRADED, UNGRADED)
    ]
    assert index.evict(SLOT, lambda _: False) == [(both.chain("older", 3)[-1], SLOT)]


def test_a_session_tells_of_a_return_where_the_prompt_does_not():
    """Agents that have begun afresh, as from a summary, come back. Other new prompts do not."""
    policy, grades = Policy(), {}
    for number in range(3000):
        origin = Origin(session=number % 50 if number % 2 else f"once {number}")
        (run,) = policy.use([(number, n) for n in range(4)], 9, 100, origin=origin)
        grades[number % 2] = run.grade
        if number % 2 and number > 10:
            policy.use([(number - 10, n) for n in range(4)], 9, 100)
    assert grades[1] > grades[0] + 8
