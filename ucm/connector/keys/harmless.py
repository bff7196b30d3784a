"""Normalises an engine's description by removing what is known not to decide its KV.

Engines that differ only in such harmless settings then hit each other's chunks. A setting whose
effect is uncertain stays in. Chunks may also be stored under a root that was made from the whole
description, so UCM reads under those roots too.
"""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm.model_executor.models.registry import ModelRegistry

from ucm.connector import compat
from ucm.connector.keys.identity import canonical, depends_on_length, models_of

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

Description = dict[str, Any]  # This is the parsed JSON that `describe_engine` returns.

# These fields of a model's configuration serve tokenizers, sampling, training or transformers.
UNUSED_FIELDS = {
    "attention_dropout",
    "bos_token_id",
    "chunk_size_feed_forward",
    "eos_token_id",
    "initializer_range",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "pad_token_id",
    "pretraining_tp",
    "return_dict",
    "router_aux_loss_coef",
    "use_cache",
}
# The models in these modules of vLLM compute nothing from `UNUSED_FIELDS`, which a test checks in
# their source. Other models do: n-gram embeddings, for example, start afresh at `eos_token_id`.
CHECKED = re.compile(
    r"vllm\.(model_executor\.)?models\.("
    "bloom|chatglm|commandr|deepseek_(eagle|mtp|v2|v32|v4)|ernie45(_moe)?|exaone4?|falcon(_h1)?|"
    "gemma[234]?|gemma3_mm|glm4(_moe(_lite)?(_mtp)?)?|gpt2|gpt_(j|oss)|granite(moe(hybrid|shared)?)?|"
    "internlm2|jamba|kimi_k(3|25)|lfm2(_moe)?|llama(_eagle3?|4)?|mamba2?|minicpm3?|minimax_m2|"
    "mistral(_large_3)?|mixtral|nemotron(_h|_nas)?|olmoe|opt|phi3|qwen2(_moe|_vl|_5_vl)?|"
    "qwen3(_moe|_next|_vl|_vl_moe|_5)?(_mtp)?|stablelm|step3(_text|p5)"
    ")"
)
_STATE_DTYPES = {"mamba_cache_dtype": "auto", "mamba_ssm_cache_dtype": "auto"}
_DEEPSEEK = re.compile("(DeepseekV(2|3|32)|AXK1)ForCausalLM|DeepSeekMTPModel")


def normalised_config(described: str, config: "VllmConfig", has_states: bool) -> Description:
    """Return a description that is equal for engines that differ only in harmless settings.

    `described` comes from `describe_engine`. `has_states` says whether any cache group holds
    recurrent state.
    """
    engine: Description = json.loads(described)
    models = models_of(config)
    cache = engine["cache"]
    for entry, model in zip(engine["models"], models, strict=True):
        fields = json.loads(_restore_rope(entry["config"], model))
        # A quantization config can say "dynamic" too, which there is not a kind of RoPE.
        if not depends_on_length(canonical(_without(fields, {"quantization_config"}))):
            entry["max_model_len"] = None
        if _is_checked(model):
            fields = _without(fields, UNUSED_FIELDS)
            entry["model_impl"] = "auto"
        entry["config"] = canonical(fields)
    if not _is_recurrent(config, has_states):
        cache |= {name: value for name, value in _STATE_DTYPES.items() if name in cache}
    # Two spellings of one cache dtype can be merged, since the description has each layer's dtype.
    own_dtype = str(config.model_config.dtype).removeprefix("torch.")
    spellings = {own_dtype: "auto", "fp8_e4m3": "fp8"}
    cache["cache_dtype"] = spellings.get(cache["cache_dtype"], cache["cache_dtype"])
    if all(_is_checked(model) and not model.use_mla for model in models):
        engine["attention"] = {}  # These settings affect only latent attention and its indexers.
    return engine


def whole_descriptions(described: str, config: "VllmConfig", has_states: bool) -> Iterator[str]:
    """Yield this engine's whole description, as each kind of host or executor would make it.

    The arguments are those of `normalised_config`. Some of the results may be equal.
    """
    engine: Description = json.loads(described)
    cache = engine["cache"]
    caches = [cache]
    # With AVX-512 BF16, vLLM's CPU platform sets this field to float32 for every model.
    name = "mamba_ssm_cache_dtype"
    if compat.runs_on_cpu() and name in cache and not _is_recurrent(config, has_states):
        caches += [cache | {name: dtype} for dtype in ("auto", "float32")]
    restored = [
        entry | {"config": _restore_rope(entry["config"], model)}
        for entry, model in zip(engine["models"], models_of(config), strict=True)
    ]
    for models in (restored, engine["models"]):
        yield from (canonical(engine | {"models": models, "cache": each}) for each in caches)


def _without(fields: dict[str, Any], names: set[str]) -> dict[str, Any]:
    """Drop these names, also from the text config and from the model that an EAGLE draft wraps."""
    inner = [name for name in ("text_config", "model") if isinstance(fields.get(name), dict)]
    kept = {name: value for name, value in fields.items() if name not in names}
    return kept | {name: _without(fields[name], names) for name in inner}


def _is_recurrent(config: "VllmConfig", has_states: bool) -> bool:
    signs = ("is_hybrid", "is_attention_free", "has_inner_state")
    return has_states or any(getattr(m, sign, False) for m in models_of(config) for sign in signs)


def _is_checked(model: "ModelConfig") -> bool:
    """Return whether the model's class comes from a module in `CHECKED`.

    The name of the architecture is not enough: a plugin may register its own class under it.
    """
    entries = [ModelRegistry.models.get(name) for name in model.architectures or ()]
    modules = [getattr(entry, "module_name", "") for entry in entries]
    if not modules or getattr(model, "model_class_overrides", None):
        return False
    return _is_vllms(model) and all(map(CHECKED.fullmatch, modules))


def _is_vllms(model: "ModelConfig") -> bool:
    return str(getattr(model.model_impl, "value", model.model_impl)) in ("auto", "vllm")


def _restore_rope(text: str, model: "ModelConfig") -> str:
    """Undo a change that loading a DeepSeek model makes to its configuration, given as JSON.

    vLLM's DeepSeek layers turn any scaled RoPE into a kind of their own, chosen by the other
    parameters, and write that into the configuration. The scheduler sees the change only if the
    worker runs in its process, as with one rank, so keys would otherwise depend on the executor.
    """
    if _is_vllms(model) and model.use_mla and any(map(_DEEPSEEK.fullmatch, model.architectures)):
        return re.sub('"rope_type": "deepseek_(yarn|llama_scaling)"', '"rope_type": "yarn"', text)
    return text
