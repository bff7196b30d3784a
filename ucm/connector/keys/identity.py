"""Describes an engine by every setting that decides KV bytes. Its keys start from that."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from vllm.model_executor.models import registry

from ucm.connector import compat
from ucm.connector.layout.groups import Group

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# These fields of vLLM's configurations decide KV bytes.
_MODEL_SETTINGS = (
    "dtype",
    "quantization",
    "quantization_config",
    "disable_sliding_window",
    "model_impl",
    "model_class_overrides",
    "code_revision",
    "hf_image_processor_config",  # Some models normalise pixels on the device.
)
_CACHE_SETTINGS = (
    "cache_dtype",
    "kv_cache_dtype_skip_layers",
    "sliding_window",
    "sliding_window_cache_dtype",
    "mamba_cache_dtype",
    "mamba_ssm_cache_dtype",
    "kv_sharing_fast_prefill",
)
_ATTENTION_SETTINGS = ("indexer_kv_dtype", "indexer_logits_dtype", "use_prefill_query_quantization")
_MEDIA_SETTINGS = (
    "language_model_only",
    "mm_encoder_attn_dtype",
    "mm_encoder_fp8_scale_path",
    "mm_device_do_normalize",
    "video_pruning_rate",
    "video_pruning_method",
)
# These fields of a model's configuration say only where it came from, so they are left out.
_ORIGIN_FIELDS = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}


def describe_engine(
    config: "VllmConfig",
    groups: Sequence[Group],
    chunk: int,
    namespace: str,
    variables: Mapping[str, str] | None = None,
) -> str:
    """Describe as JSON all that may decide KV bytes, except the weights.

    The result names no path, rank or process, so equal engines on different hosts agree on it.

    Args:
        groups: The cache groups of the whole model.
        chunk: The number of tokens in a whole chunk.
        namespace: The operator's setting that keeps otherwise equal engines apart.
        variables: The workers' environment variables that decide KV bytes.
    """
    speculative = config.speculative_config
    drafts = compat.drafts(config)
    # These two appear only when they are not empty. Most engines have neither, and their
    # description must not change, or their stored chunks would no longer hit.
    unusual = {"variables": variables, "replaced_models": _replaced_models(config)}
    return canonical(
        {
            # A release of vLLM may reorder a model's K, or repack a page, without notice.
            "vllm": compat.VERSION,
            "models": [_describe_model(model) for model in models_of(config)],
            "draft": speculative.method if speculative and drafts.has_model else None,
            "lookahead": drafts.lookahead,
            "cache": pick(config.cache_config, _CACHE_SETTINGS),
            "attention": pick(getattr(config, "attention_config", None), _ATTENTION_SETTINGS),
            "groups": [group.identity() for group in groups],
            "chunk_tokens": chunk,
            "namespace": namespace,
            **{name: value for name, value in unusual.items() if value},
        }
    )


def canonical(value: object) -> str:
    """Return JSON that is the same for equal values, in any process."""
    return json.dumps(_plain(value), sort_keys=True)


def _plain(value: object) -> object:
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, dict):
        return {str(k): _plain(v) for k, v in value.items() if k not in _ORIGIN_FIELDS}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(canonical, value))
    return value if isinstance(value, str | int | float | None) else str(value)


def pick(source: object, names: Sequence[str]) -> dict[str, object]:
    """Return the named attributes that are set, so that listing a newer name changes no key."""
    found = {name: getattr(source, name, None) for name in names}
    return {name: value for name, value in found.items() if value is not None}


def models_of(config: "VllmConfig") -> list["ModelConfig"]:
    """Return the configuration of the model, and that of the draft model if there is one."""
    speculative = config.speculative_config if compat.drafts(config).has_model else None
    draft = speculative.draft_model_config if speculative else None
    return [config.model_config, draft] if draft else [config.model_config]


def depends_on_length(model_config: str) -> bool:
    """Return whether the model's RoPE chooses its frequencies by the longest sequence allowed."""
    return any(f'"{kind}"' in model_config for kind in ("longrope", "su", "dynamic"))


def _describe_model(model: "ModelConfig") -> dict[str, object]:
    text = canonical(model.hf_config)
    return {
        "config": text,
        "max_model_len": model.max_model_len if depends_on_length(text) else None,
        "media": pick(model.multimodal_config, _MEDIA_SETTINGS),
        **pick(model, _MODEL_SETTINGS),
    }


def _replaced_models(config: "VllmConfig") -> dict[str, str]:
    """Map each of vLLM's architectures that a plugin has replaced to the module of its new class.

    A hardware vendor's plugin is left out, because its caches already have encodings of their own.
    """
    if compat.is_plugin():
        return {}
    replaced = {}
    for model in models_of(config):
        for name in registry._VLLM_MODELS.keys() & set(model.architectures or ()):
            entry = registry.ModelRegistry.models.get(name)
            loaded_class = getattr(entry, "model_cls", None)
            module = loaded_class.__module__ if loaded_class else getattr(entry, "module_name", "")
            if not module.startswith("vllm."):
                replaced[name] = module
    return replaced
