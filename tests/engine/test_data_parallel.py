"""`vllm serve` with two data-parallel ranks, which share one store."""

import pytest

from tests.engine.models import tokens
from tests.engine.preloaded import PreloadedEngine
from tests.engine.serving import ask
from tests.waiting import settles_at, until

pytestmark = [pytest.mark.engine, pytest.mark.extended]

PROMPT = tokens(700)


def test_what_one_rank_computed_the_other_loads(llama, disk, tmp_path):
    arguments = ["--data-parallel-size", "2", "--api-server-count", "1", "--max-model-len", "2048"]
    settings = disk | {"cpu_size": "64MiB"}
    with PreloadedEngine(str(llama), settings, tmp_path / "log", arguments) as engine:
        engine.headers["X-data-parallel-rank"] = "0"
        cold = engine.complete(PROMPT, 4)
        own = engine.complete(PROMPT, 4)
        assert (cold.cached_tokens, own.cached_tokens) == (0, 640)
        until(lambda: len(list(tmp_path.glob("*/*/*/*.ucm"))) == 3)

        engine.headers["X-data-parallel-rank"] = "1"
        hit, loaded = ask(engine, PROMPT)
        assert loaded == {"memory": 640} and hit.same_as(own)
        settles_at(lambda: engine.metric("ucm_hit_tokens_total", 'engine="1"'), 640)
