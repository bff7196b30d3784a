"""What does not decide KV bytes leaves the root as it is, and released roots are still read."""

import ast
import json
import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import vllm
from vllm.config import CacheConfig, LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.models.registry import ModelRegistry

from tests.connector.keys.groups import GROUP
from tests.engine.models import save_model
from ucm.connector.keys import harmless
from ucm.connector.keys.file_digests import digest_files, stamp
from ucm.connector.keys.hashing import root_of
from ucm.connector.keys.identity import describe_engine
from ucm.connector.keys.manager import KeyManager
from ucm.connector.keys.weight_checksum import unknown_weights
from ucm.connector.keys.weights import Weights
from ucm.connector.layout.chunks import ChunkLayout, Rule
from ucm.settings import Settings

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def config_of(folder, load=None, cache=None, fields=None, **arguments):
    """`fields` are set afterwards, since vLLM's CPU platform would refuse or change some."""
    config = VllmConfig(
        model_config=ModelConfig(str(folder), skip_tokenizer_init=True, **arguments),
        load_config=LoadConfig(**load or {}),
        cache_config=CacheConfig(),
    )
    vars(config.cache_config).update(cache or {})
    vars(config.model_config.hf_config).update(fields or {})
    return config


def keys_of(config, is_state=False):
    weights = Weights(config, Settings(), SimpleNamespace(on_workers=lambda _: [unknown_weights()]))
    weights.loaded.result(60)
    layout = ChunkLayout([GROUP], [Rule(lambda tokens: tokens * is_state, is_state)], Settings())
    keys = KeyManager(config, "", layout, weights, None)
    keys.find_root()
    keys.extra_keys.close()
    return keys


def root(folder, **changes):
    return keys_of(config_of(folder, **changes)).root


HARMLESS = {
    **{
        name: {"load": {"load_format": name}}
        for name in ("hf", "safetensors", "fastsafetensors", "runai_streamer")
    },
    "ignore_patterns": {"load": {"ignore_patterns": ["*.pth"]}},
    "eos_token_id": {"hf_overrides": {"eos_token_id": [2, 7]}},
    "other ids": {"hf_overrides": {"bos_token_id": 5, "pad_token_id": None}},
    "training": {"hf_overrides": {"use_cache": False, "attention_dropout": 0.1}},
    "mamba": {"cache": {"mamba_cache_dtype": "float32", "mamba_ssm_cache_dtype": "float16"}},
    "the KV dtype spelled out": {"cache": {"cache_dtype": "bfloat16"}},
    "model_impl": {"model_impl": "vllm"},
}


@pytest.mark.parametrize("change", HARMLESS)
def test_a_harmless_change_keeps_the_root(model, change):
    assert root(model, **HARMLESS[change]) == root(model)


def test_the_longest_sequence_counts_for_a_dynamic_rope_but_not_for_dynamic_quantization(model):
    for fields, count in (
        ({"quantization_config": FP8}, 1),
        ({"rope_parameters": DYNAMIC_ROPE}, 2),
    ):
        assert len({root(model, fields=fields, max_model_len=n) for n in (100, 200)}) == count


def test_whatever_may_decide_kv_bytes_changes_the_root(model):
    changes = [
        {},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"hf_overrides": {"a_field_that_ucm_does_not_know": 1}},
        {"dtype": "float16"},
        {"cache": {"cache_dtype": "float16"}},
        {"cache": {"cache_dtype": "fp8"}},
        {"cache": {"cache_dtype": "fp8_e5m2"}},
    ]
    assert len({root(model, **change) for change in changes}) == len(changes)
    assert root(model, cache={"cache_dtype": "fp8_e4m3"}) == root(model, **changes[5])


@pytest.mark.parametrize(
    "architecture, changes",
    [
        ("Qwen4ExpForCausalLM", {}),
        ("APluginsForCausalLM", {}),
        ("LlamaForCausalLM", {"model_impl": "transformers"}),
        ("LlamaForCausalLM", {"model_class_overrides": {"LlamaForCausalLM": "mine:Llama"}}),
    ],
)
def test_eos_counts_where_the_model_uses_it_or_might(model, architecture, changes):
    roots = set()
    for eos in (2, 7):
        config = config_of(model, fields={"eos_token_id": eos})
        config.model_config.model_arch_config.architectures = [architecture]
        vars(config.model_config).update(changes)
        roots.add(keys_of(config).root)
    assert len(roots) == 2


def test_mambas_settings_count_for_a_recurrent_model(model):
    configs = [config_of(model, cache={"mamba_ssm_cache_dtype": t}) for t in ("auto", "float32")]
    one, other = (keys_of(config, is_state=True) for config in configs)
    assert {one.root, *(r.root for r in one.other_roots)}.isdisjoint(
        {other.root, *(r.root for r in other.other_roots)}
    )


def test_the_loader_counts_where_it_picks_other_files(model, tmp_path):
    def roots(*loaders):
        return len({root(folder, load={"load_format": loader}) for loader in loaders})

    folder = shutil.copytree(model, tmp_path / "twice")
    shutil.copy(folder / "model.safetensors", folder / "older.safetensors")
    index = {"weight_map": {"lm_head.weight": "model.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert (roots("auto", "hf", "safetensors"), roots("auto", "runai_streamer")) == (1, 2)
    (folder / "older.safetensors").rename(folder / "consolidated.safetensors")
    assert (roots("hf", "safetensors"), roots("auto", "hf"), roots("hf", "mistral")) == (1, 2, 2)


@pytest.mark.parametrize("loader", ["auto", "safetensors"])
def test_either_kind_of_cpu_reads_what_both_stored_under_version_1(model, loader, monkeypatch):
    digests = [digest_files([stamp(model / "model.safetensors")], None)]
    weights = "[] files " + json.dumps([loader, ["original/**/*"], digests])
    stored, engines = set(), []
    for avx512_bf16 in (False, True):
        monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda has=avx512_bf16: has)
        config = config_of(model, load={"load_format": loader})
        stored.add(root_of(describe_engine(config, [GROUP], 256, ""), weights))
        engines.append(keys_of(config))
    assert len(stored) == 2 and engines[0].root == engines[1].root
    assert all(stored <= {other.root for other in keys.other_roots} for keys in engines)


MENTIONS = {"commandr.py": {"attention_dropout"}}  # It keeps the value, and never uses it.


@cache
def scan(file):
    """The unused fields that a file reads, and the files of vLLM's other models that it imports."""
    top, names, modules = Path(vllm.__file__).parents[1], set(), []
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute | ast.Constant):
            names.add(str(getattr(node, "attr", None) or node.value))
        elif isinstance(node, ast.ImportFrom):
            base = file.parents[node.level - 1] if node.level else top
            module = base.joinpath(*(node.module or "").split("."))
            modules += [module, *(module / alias.name for alias in node.names)]
    files = [each for m in modules for each in (m.with_suffix(".py"), m / "__init__.py")]
    models = [f for f in files if f.is_relative_to(top / "vllm") and "models" in f.parts]
    return names & harmless.UNUSED_FIELDS, list(filter(Path.exists, models))


@pytest.mark.slow
def test_no_checked_model_reads_a_field_that_ucm_calls_unused():
    top = Path(vllm.__file__).parents[1]
    modules = {getattr(entry, "module_name", "") for entry in ModelRegistry.models.values()}
    paths = [top / name.replace(".", "/") for name in modules if harmless.CHECKED.fullmatch(name)]
    files = [path / "__init__.py" if path.is_dir() else path.with_suffix(".py") for path in paths]
    assert len(files) > 50
    for file in files:  # It grows.
        files += [each for each in dict.fromkeys(scan(file)[1]) if each not in files]
    found = {str(file).rpartition("/models/")[2]: scan(file)[0] for file in files}
    assert {
        name: fields for name, fields in found.items() if fields - MENTIONS.get(name, set())
    } == {}
    assert "eos_token_id" in scan(top / "vllm/models/qwen4_exp/nvidia/model_state.py")[0]
