import random

import pytest

from tests.sim.world import World
from tests.store.simulated import Store


@pytest.fixture
def store(tmp_path):
    world = World(random.Random(0))
    with world.patches():
        yield lambda pool, disk, **others: Store(world, tmp_path, pool, disk, **others)
    assert not any(each.service.monitor.faults["unexpected_errors"] for each in world.servers)
