"""The largest models in the simulator. vLLM's own code for each declares its layers' caches."""

import os
import pickle
import subprocess
import sys
from unittest.mock import patch

import pytest

from tests.kinds.families import FAMILIES, SPLITS
from tests.sim import engine as simulated
from tests.sim.device import Speeds
from tests.sim.engine import Shape, attention_layer
from tests.sim.run import Simulation
from tests.sim.versions import Cache
from ucm.store.config import Tiers

pytestmark = pytest.mark.slow

GIB = 1 << 30


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kinds.fake_gpu", folder]
    subprocess.run(command, env=environment, check=True)
    return pickle.loads((folder / "built.pickle").read_bytes())


class Model:
    """One family at one split, as the simulator's `Shape.family`."""

    def __init__(self, built):
        self._built, config = built, pickle.loads(built.config)
        declared = [each for stage in built.stages for each in stage.values()]
        self._ratio = max(each.spec.tokens_per_state for each in declared)
        self.block = config.cache_config.block_size
        self.unit = max(self.block, 256)  # Chunks and the tests' prompts are multiples of it.
        self.shape = Shape(
            family=self,
            speeds=Speeds(link_rate=50e9),  # Tokens have their real size here.
            layout=config.cache_config.kv_cache_layout,
            kv_heads=min(config.model_config.get_total_num_kv_heads(), 4),
            tp=config.parallel_config.tensor_parallel_size,
            pp=config.parallel_config.pipeline_parallel_size,
            drafts=config.speculative_config and config.speculative_config.method,
        )

    def configure(self, shape, folder, settings):
        """Return the configuration that vLLM made for the GPU, with a small cache."""
        config = pickle.loads(self._built.config)
        config.kv_transfer_config.kv_connector_extra_config = settings
        config.cache_config.num_gpu_blocks_override = 600 if self.block <= 256 else 60
        config.cache_config.enable_extensible_kv_cache = False
        config.model_config.max_model_len = 4 * self.unit
        config.scheduler_config.max_num_batched_tokens = 2 * self.unit
        return config

    def caches(self, shape, stage):
        return {name: self._cache(name, each) for name, each in self._built.stages[stage].items()}

    def _cache(self, name, declared):
        manager, params = (
            declared.manager_config.manager_cls.__name__,
            declared.manager_config.params,
        )
        return Cache(
            declared.spec,
            window=getattr(params, "sliding_window", 0),
            latent=getattr(declared.spec, "max_tp_shards", None) == 1,
            state=manager == "MambaManager",
            ring=self._ratio * (manager == "CircularBufferManager"),
            replayed=getattr(params, "bounded_replay", False),
            draft=manager == "DFlashSlidingWindowManager",
            config=declared,
            layer=attention_layer(self._built.backends[name]),
        )


@pytest.fixture
def sim():
    with Simulation(chunk_tokens=256, checkpoint_tokens=8192) as simulation:
        simulation.tiers = Tiers(GIB // 4, (str(simulation.disk),), GIB, "", 0)
        with patch.object(simulated, "make_config", lambda s, *a: s.family.configure(s, *a)):
            yield simulation


@pytest.mark.parametrize("split", SPLITS, ids="tp{0[0]} pp{0[1]}".format)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_hits_from_memory_and_after_a_restart(sim, built, family, split, declined):
    model = Model(built[(family, *split)])
    sim.start(model.shape)
    assert not declined
    whole = 2 * model.unit
    assert sim.ask(prompt := sim.text(whole + 9))[0] == {}
    assert sim.ask(prompt)[0] == {"host": whole}
    sim.start(model.shape)
    assert sim.ask(prompt + sim.text(20))[0] == {"disk": whole}


def test_vllm_itself_turns_ucm_away_from_one_family(built):
    """vLLM checks the connector's name against a list. docs/support.md says so."""
    refusals = {family: each.refusal for (family, *_), each in built.items() if each.refusal}
    assert refusals.keys() == {"Step5"} and "only transferred by" in refusals["Step5"]
