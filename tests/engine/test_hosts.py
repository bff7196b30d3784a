"""One real engine on two hosts."""

import os
import shutil

import pytest
import torch

from tests.engine.hosts import engine_on, two_networks
from tests.engine.models import save_model, tokens
from tests.engine.offline import Offline
from tests.engine.serving import close
from tests.waiting import until

pytestmark = [
    pytest.mark.engine,
    pytest.mark.extended,
    pytest.mark.skipif(os.geteuid() != 0, reason="only root can make network namespaces"),
]

PROMPT = tokens(700)


@pytest.fixture
def networks():
    with two_networks() as networks:
        yield networks


def chunk_files(disk):
    return list(disk.glob("*/*/*.ucm"))


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_it_hits_after_a_restart_unless_a_host_has_lost_its_disk(split, networks, tmp_path):
    # The model is in float32, because a sum over two ranks rounds differently from one rank's.
    model = save_model(tmp_path / "model", dtype=torch.float32)
    disks = [tmp_path / "first", tmp_path / "second"]

    def start():
        return engine_on(networks, [model] * 2, disks, dtype="float32", **{split: 2})

    with start() as engine:
        cold = engine.ask(PROMPT)
        own = engine.ask(PROMPT)
        assert (cold.cached, own.cached, own.loaded) == (0, 640, {})
        hit = engine.ask_afresh(PROMPT)
        assert hit.loaded == {"memory": 640} and hit.output == own.output
        until(lambda: len(chunk_files(disks[1])) >= 3)
    with start() as engine:
        hit = engine.ask(PROMPT)
        assert hit.loaded == {"disk": 640} and hit.output == own.output

    # An engine on one host reads the parts of both.
    with Offline(model, {"disk_path": list(map(str, disks))}, dtype="float32") as engine:
        hit = engine.ask(PROMPT)
        assert hit.loaded == {"disk": 640} and close(hit, own)

    shutil.rmtree(disks[1])
    with start() as engine:
        miss = engine.ask(PROMPT)
        assert miss.cached == 0 and miss.output == cold.output
        healed = engine.ask_afresh(PROMPT)
        assert sum(healed.loaded.values()) == 640 and healed.output == own.output


def test_hosts_with_different_weight_files_make_no_hit(networks, tmp_path):
    models = [save_model(tmp_path / f"model {seed}", seed=seed) for seed in (0, 1)]
    disks = [tmp_path / "first", tmp_path / "second"]
    with engine_on(networks, models, disks, tensor_parallel_size=2) as engine:
        engine.ask(PROMPT)
        assert engine.ask_afresh(PROMPT).cached == 0
        assert "has other weight files than the first host" in engine.log()
    assert not chunk_files(disks[0]) and not chunk_files(disks[1])
