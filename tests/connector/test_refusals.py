"""What UCM cannot serve stops start-up, or turns it off, with the reason."""

import dataclasses

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1 import kv_cache_interface as specs

from tests.sim import conftest
from tests.sim.engine import Shape, make_config
from ucm.connector import UCMConnector, support
from ucm.connector.layout.groups import Unsupported
from ucm.connector.patches.wrapping import before
from ucm.settings import SettingError

PAGE = {"block_size": 16, "num_kv_heads": 1, "head_size": 64, "dtype": torch.half}
declined = conftest.declined


@pytest.fixture
def config(tmp_path):
    return make_config(Shape(), tmp_path, {"cpu_size": "8MiB", "disk_size": 0})


def build(config, spec=None, role=KVConnectorRole.SCHEDULER):
    groups = [specs.KVCacheGroupSpec(["layer"], spec or specs.FullAttentionSpec(**PAGE))]
    connector = UCMConnector(config, role, specs.KVCacheConfig(4, [], groups))
    if role == KVConnectorRole.WORKER:
        connector.register_kv_caches({})
    return connector


def test_a_pipeline_on_rays_compiled_graph_is_declined(config, declined, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RAY_V2_EXECUTOR_BACKEND", "0")
    changes = {"pipeline_parallel_size": 2, "distributed_executor_backend": "ray"}
    vars(config.parallel_config).update(changes)
    assert build(config).get_num_new_matched_tokens(None, 0) == (0, False)
    assert "Ray executor" in declined[0]


@pytest.mark.parametrize("kind", ["decode", "prefill"])
def test_a_plugins_context_parallelism_is_declined(config, declined, kind, monkeypatch):
    monkeypatch.setattr("ucm.connector.compat.is_plugin", lambda: True)
    setattr(config.parallel_config, f"{kind}_context_parallel_size", 2)
    assert build(config).get_num_new_matched_tokens(None, 0) == (0, False)
    assert "context parallelism" in declined[0]


def test_an_unknown_kind_of_cache_is_declined_by_name(config, declined):
    novel = dataclasses.make_dataclass(
        "NovelSpec", [], bases=(specs.FullAttentionSpec,), frozen=True
    )
    for spec in (novel(**PAGE), specs.CrossAttentionSpec(**PAGE)):
        assert build(config, spec).get_num_new_matched_tokens(None, 0) == (0, False)
        assert type(spec).__name__ in declined.pop()


@pytest.mark.parametrize("kind", [kind for kind in support.DECLINED if kind.endswith("Spec")])
def test_a_kind_of_cache_that_cannot_be_reused_is_declined_with_its_reason(config, declined, kind):
    # Kinds go by their names, and this vLLM has only some of them.
    spec = dataclasses.make_dataclass(kind, [], bases=(specs.FullAttentionSpec,), frozen=True)
    assert build(config, spec(**PAGE)).get_num_new_matched_tokens(None, 0) == (0, False)
    assert kind in declined[0] and "does not know" not in declined[0]


def test_ranks_with_schedulers_of_their_own_are_declined_on_both_sides(config, declined):
    changes = {"world_size": 2, "distributed_executor_backend": "external_launcher"}
    vars(config.parallel_config).update(changes)
    assert build(config).get_num_new_matched_tokens(None, 0) == (0, False)
    assert "launcher" in declined[0]
    assert build(config, role=KVConnectorRole.WORKER).why_declined() == declined[0]


def test_a_bad_setting_is_refused_by_name(config):
    config.kv_transfer_config.kv_connector_extra_config["cpu_sise"] = "1GiB"
    with pytest.raises(SettingError, match="cpu_sise is unknown; the nearest is cpu_size"):
        build(config)


@pytest.mark.parametrize(
    "part, name, reason",
    [
        ("attention_config", "use_non_causal", "later tokens"),
        ("aux_output_config", "", "experts"),
        ("cache_config", "use_replayssm", "rebuilt by replay"),
    ],
)
def test_a_model_that_cannot_resume_runs_without_a_cache(config, part, name, reason, monkeypatch):
    warnings = []
    monkeypatch.setattr("ucm.connector.connector.log.warning", lambda _, why: warnings.append(why))
    setattr(getattr(config, part), name or "enable_return_routed_experts", True)
    assert build(config).get_num_new_matched_tokens(None, 0) == (0, False)
    assert reason in warnings[0]


def test_a_patch_whose_target_has_another_shape_fails_loudly():
    class Executor:
        def sleep(self, depth): ...

    with pytest.raises(Unsupported, match=r"no Executor.sleep\(level\)"):
        before(Executor(), "sleep", ("level",), print)
