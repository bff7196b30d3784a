"""On a real engine, the pool spends its room on what the device lacks."""

from collections import Counter

import pytest
import torch

from tests.engine.models import save_model, tokens
from tests.engine.offline import Offline, connector
from tests.waiting import until
from ucm.connector.features.device_cache import DeviceCacheReporter
from ucm.store import messages

pytestmark = pytest.mark.engine

PROMPTS = [tokens(513, seed) for seed in range(12)]  # Each has two chunks of 1 MiB.
# The device holds six of the prompts, and the pool nine.
DEVICE = {
    "block_size": 128,
    "kv_cache_memory_bytes": 13 << 20,
    "max_model_len": 640,
    "dtype": "float32",
}
POOL = {"cpu_size": "19MiB"}


def is_at_rest(llm):
    """Whether the store has written all that was saved, and has ended its reads."""
    connection = connector(llm)._scheduler.link.connection
    connection.wait(connection.flush(), 10)
    return not connection.wait(connection.ask(messages.Stats()), 10)["memory_held"]


def stop_reporting(llm):
    (reporter,) = connector(llm)._scheduler.observers.of_kind(DeviceCacheReporter)
    reporter.recover()
    reporter.finished = lambda state, failed: None


def take_turns(engine, expected):
    """Sends each prompt once, checks its output, and returns the tokens loaded from each tier."""
    loaded = Counter()
    for prompt, output in zip(PROMPTS, expected, strict=True):
        reply = engine.ask(prompt, 1)
        assert reply.output == output
        loaded.update(reply.loaded)
        until(lambda: engine.call(is_at_rest))
    return loaded


def test_more_hits_come_from_memory_and_a_restart_hits_as_far(tmp_path, disk):
    model = save_model(tmp_path / "model", dtype=torch.float32)
    with Offline(model, disk | POOL, **DEVICE) as engine:
        own_hits = []
        for prompt in PROMPTS:
            engine.ask(prompt, 1)
            own_hits.append(engine.ask(prompt, 1).output)
            until(lambda: engine.call(is_at_rest))
        take_turns(engine, own_hits)
        assert take_turns(engine, own_hits) == {"memory": 12 * 512}
    with Offline(model, disk | POOL, **DEVICE) as engine:
        engine.call(stop_reporting)
        assert take_turns(engine, own_hits) == {"disk": 12 * 512}
        take_turns(engine, own_hits)
        with_copies = take_turns(engine, own_hits)
    assert with_copies.total() == 12 * 512 and with_copies["disk"] >= 3 * 512
