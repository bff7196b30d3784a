"""Two real replicas, whose KV events reach Dynamo's own router."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count

import pytest

from benchmarks.routing import Dynamo, publishing
from tests import systems
from tests.engine.models import tokens
from tests.interop.conftest import ARGUMENTS
from tests.waiting import settles_at, until
from ucm.bench.engine import ONE_CORE, VllmServer

_seeds = count()


def start(number, model, folder):
    """The device holds 18 blocks, memory 15 chunks of two blocks, and the disk 47 chunks.

    Memory keeps no copies of the device's 8 chunks, so it takes six further prompts, of four chunks
    each, to push a prompt out of both.
    """
    settings = {"cpu_size": "16MiB", "disk_path": str(folder / f"kv{number}"), "disk_size": "48MiB"}
    flags = [*ARGUMENTS, "--num-gpu-blocks-override", "18", *publishing(f"ipc://{folder}/{number}")]
    return VllmServer(model, settings, folder / f"{number}.log", flags, ONE_CORE)


@pytest.fixture(scope="module")
def fleet(model, folder):
    sys.path.append(str(systems.pip("dynamo", "ai-dynamo-runtime==1.6.1")))
    with ExitStack() as stack, ThreadPoolExecutor(2) as threads:
        engines = list(threads.map(lambda n: stack.enter_context(start(n, model, folder)), [0, 1]))
        yield engines, stack.enter_context(closing(Dynamo([f"ipc://{folder}/{n}" for n in (0, 1)])))


def send(engine, prompts=1):
    """Send so many new prompts, and return the last one."""
    prompt = None
    for _ in range(prompts):
        prompt = tokens(1025, next(_seeds))
        engine.complete(prompt, 1)
    return prompt


def await_subscription(engine, router, replica):
    """Wait until the router gets the engine's events. ZeroMQ drops those that are sent earlier."""
    prompt = [7] * 129

    def is_heard():
        engine.forget()
        engine.complete(prompt, 1)
        time.sleep(0.2)
        return router.blocks(prompt, replica)[0]

    until(is_heard)


@pytest.mark.parametrize("replica", [0, 1])
def test_a_prompt_goes_where_it_is_until_it_has_been_evicted(fleet, replica):
    engines, router = fleet
    engine = engines[replica]
    await_subscription(engine, router, replica)
    prompt = send(engine)
    costs = []
    for more, blocks in [(0, (8, 8, 8)), (2, (0, 8, 8)), (4, (0, 0, 8))]:
        send(engine, more)
        settles_at(lambda: router.blocks(prompt, replica), blocks)
        choices = [router.select(prompt) for _ in range(10)]
        assert {choice["worker_id"] for choice in choices} == {replica}
        costs.append(choices[0]["effective_prefill_tokens"])
    assert costs[0] < costs[1] < costs[2] < 1025
    send(engine, 12)
    settles_at(lambda: router.blocks(prompt, replica), (0, 0, 0))
    assert router.select(prompt)["effective_prefill_tokens"] == 1025
    assert not engine.complete(prompt, 1).cached_tokens


def test_after_a_restart_a_router_learns_of_a_stored_prompt_when_it_is_next_used(
    fleet, model, folder
):
    prompt = send(fleet[0][0])
    fleet[0][0].stop()
    with start(0, model, folder) as engine, closing(Dynamo([f"ipc://{folder}/0"])) as router:
        await_subscription(engine, router, 0)
        assert router.blocks(prompt, 0) == (0, 0, 0)
        before = engine.hits()["disk"]  # The probe of the subscription may have hit too.
        assert engine.complete(prompt, 1).cached_tokens == 1024 == engine.hits()["disk"] - before
        send(engine, 6)
        settles_at(lambda: router.blocks(prompt, 0), (0, 0, 8))
