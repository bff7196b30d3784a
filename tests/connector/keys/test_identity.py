"""An engine's keys start from its weights' content and from all settings that decide KV bytes."""

import json
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import ResolvedRevision
from vllm import ModelRegistry
from vllm.config import CacheConfig, LoadConfig, ModelConfig, VllmConfig

from tests.connector.keys.groups import GROUP
from tests.engine.models import save_model
from ucm.connector.keys import file_digests
from ucm.connector.keys.file_digests import Unkeyable
from ucm.connector.keys.identity import describe_engine
from ucm.connector.keys.weight_checksum import unknown_weights
from ucm.connector.keys.weight_files import digest_weights
from ucm.connector.keys.weights import Weights
from ucm.connector.layout.groups import Group
from ucm.connector.local_store import _private_address
from ucm.settings import Settings

GOLDEN = Path(__file__).parents[2] / "golden/engine-v1.json"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "moved model")


def config_of(folder, load_format="auto", cache_dtype="auto", **arguments):
    config = VllmConfig(
        model_config=ModelConfig(str(folder), skip_tokenizer_init=True, **arguments),
        load_config=LoadConfig(load_format=load_format),
        cache_config=CacheConfig(),
    )
    config.cache_config.cache_dtype = cache_dtype
    return config


def describe(config, group=GROUP, namespace=""):
    return describe_engine(config, [group], 256, namespace)


def flip_a_bit(file):
    before, data = file.stat(), bytearray(file.read_bytes())
    data[-1] ^= 1
    with file.open("r+b") as opened:
        opened.write(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("avx512_bf16", [False, True])
def test_an_engine_is_described_as_in_format_1(model, avx512_bf16, monkeypatch):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: avx512_bf16)
    expected = json.loads(GOLDEN.read_text())
    if avx512_bf16:  # There vLLM's CPU platform sets this for every model.
        expected["cache"]["mamba_ssm_cache_dtype"] = "float32"
    described = json.loads(describe(config_of(model)))
    # vLLM's version, and the model's own configuration as transformers reads it.
    assert described.pop("vllm") and json.loads(described["models"][0].pop("config"))["head_dim"]
    assert described == expected


def test_a_moved_model_is_the_same_model(model, copy):
    one, other = config_of(model), config_of(copy, max_model_len=100, seed=5)
    assert (describe(one), digest_weights(one)) == (describe(other), digest_weights(other))


def test_every_setting_that_decides_kv_bytes_changes_the_description(model):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}
    dynamic = {"rope_parameters": rope | {"rope_type": "dynamic"}}
    quantized = config_of(model)
    quantized.model_config.quantization = "fp8"
    plain, (layer,) = config_of(model), GROUP.layers
    descriptions = [
        describe(plain),
        describe(plain, namespace="other"),
        describe(plain, Group(16, 16, (layer._replace(dtype="torch.float16"),))),
        describe(plain, Group(16, 16, (layer._replace(encoding="packed"),))),
        describe(plain, Group(32, 32, (layer._replace(encoding="packed"),))),
        describe(quantized),
        describe(config_of(model, dtype="float16")),
        describe(config_of(model, cache_dtype="fp8")),
        describe(config_of(model, cache_dtype="fp8_e5m2")),
        describe(config_of(model, hf_overrides={"rope_parameters": rope})),
        describe(config_of(model, hf_overrides={"rms_norm_eps": 0.1})),
        describe(config_of(model, hf_overrides=dynamic, max_model_len=100)),
        describe(config_of(model, hf_overrides=dynamic, max_model_len=200)),
    ]
    assert len(set(descriptions)) == len(descriptions)
    assert describe(config_of(model, dtype="bfloat16")) == descriptions[0]  # What "auto" means.


def test_a_fresh_container_names_the_weights_without_reading_them(copy, tmp_path, monkeypatch):
    def name(home):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / home))
        settings = Settings(disk_path=(str(tmp_path / "volume"),))
        engine = SimpleNamespace(on_workers=lambda _: [unknown_weights()])
        return Weights(config_of(copy), settings, engine).loaded.result(60)

    monkeypatch.setattr(file_digests, "SETTLE_NS", 0)
    first = name("first")
    with monkeypatch.context() as patch:
        patch.setattr(file_digests, "_read_whole", lambda *_: "0" * 64)
        assert name("second") == first
    time.sleep(0.02)  # A tick of the file system's clock.
    flip_a_bit(copy / "model.safetensors")
    assert name("second") != first


def test_weights_edited_after_the_engine_read_them_have_no_name(copy):
    config = config_of(copy)
    time.sleep(0.02)
    flip_a_bit(copy / "model.safetensors")
    with pytest.raises(Unkeyable, match="newer than the engine's start"):
        digest_weights(config)


def point_a_link_elsewhere(path, other):
    (path.parent / "new").symlink_to(other)
    (path.parent / "new").replace(path)


def swap_folders(path, other):
    path.rename(path.parent / "old")
    other.rename(path)


@pytest.mark.parametrize(
    "swap, what",
    [
        (point_a_link_elsewhere, "current"),
        (point_a_link_elsewhere, "one/model/model.safetensors"),
        (swap_folders, "one/model"),
        (swap_folders, "one"),
    ],
)
def test_weights_whose_path_leads_elsewhere_since_the_start_have_no_name(
    model, tmp_path, swap, what
):
    for name in ("one", "other"):
        shutil.copytree(model, tmp_path / name / "model")
    (tmp_path / "current").symlink_to(f"../{tmp_path.name}/one")
    time.sleep(0.02)  # A tick of the file system's clock.
    config = config_of(tmp_path / "current/model")
    time.sleep(0.02)
    for folder in (tmp_path, tmp_path / "one", tmp_path / "one/model"):
        (folder / "notes").touch()
    assert digest_weights(config) == digest_weights(config_of(model))
    time.sleep(0.02)
    swap(tmp_path / what, tmp_path / what.replace("one", "other").replace("current", "other"))
    with pytest.raises(Unkeyable, match="was replaced after the engine's start"):
        digest_weights(config)


def test_a_hub_model_is_named_by_the_revision_that_was_loaded(model, tmp_path):
    repository, loaded, later = tmp_path / "models--some--model", "a" * 40, "b" * 40
    for commit in (loaded, later):
        shutil.copytree(model, repository / "snapshots" / commit)
    flip_a_bit(repository / "snapshots" / later / "model.safetensors")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(loaded)
    time.sleep(0.02)
    config, name = config_of(model), digest_weights(config_of(model))
    config.model_config.model, config.load_config.download_dir = "some/model", str(tmp_path)
    assert digest_weights(config) == name
    time.sleep(0.02)
    (repository / "refs/main").write_text(later)  # Another process has downloaded it.
    for commit in (None, loaded):
        config.model_config.hf_config._commit_hash = commit
        with pytest.raises(Unkeyable, match="another revision"):
            digest_weights(config)
    config.model_config.revision = ResolvedRevision(loaded)
    assert digest_weights(config) == name


def test_a_plugin_that_replaces_one_of_vllms_models_changes_the_description(model, monkeypatch):
    config = config_of(model)
    before = describe(config)
    monkeypatch.setattr(ModelRegistry, "models", ModelRegistry.models.copy())
    ModelRegistry.register_model("AnotherForCausalLM", "plugin.models:Another")
    assert describe(config) == before
    ModelRegistry.register_model("LlamaForCausalLM", "plugin.models:Llama")
    assert describe(config) != before


@pytest.mark.parametrize("loader", ["dummy", "sharded_state", "tensorizer", "a plugin's"])
def test_weights_from_other_loaders_have_no_name(model, loader):
    with pytest.raises(Unkeyable, match=f"the {loader} loader"):
        digest_weights(config_of(model, loader))


def test_weights_streamed_from_elsewhere_have_no_name(model):
    config = config_of(model, "runai_streamer")
    config.model_config.model_weights = "s3://bucket/model"
    with pytest.raises(Unkeyable, match="remote storage"):
        digest_weights(config)


def test_data_parallel_ranks_share_a_store_and_other_engines_do_not():
    addresses = [_private_address(name, Settings()) for name in ("a_dp0", "a_dp1", "a", "b_dp0")]
    assert addresses[0] == addresses[1] == addresses[2] != addresses[3]
