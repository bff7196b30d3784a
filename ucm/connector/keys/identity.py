"""What an engine's keys start from: its weights, and every setting that decides KV bytes."""

import dataclasses
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import vllm
from huggingface_hub import try_to_load_from_cache

from ucm.connector import compat
from ucm.connector.keys.file_digests import Unkeyable, digest_files, stamp
from ucm.connector.keys.memos import MemoFolder
from ucm.connector.layout.groups import Group

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# vLLM's loaders that read the weights from files at the top of the model's folder.
FILE_LOADERS = {
    "auto",
    "fastsafetensors",
    "hf",
    "instanttensor",
    "mistral",
    "pt",
    "runai_streamer",
    "safetensors",
}
# The fields of vLLM's configurations that decide KV bytes.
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
# Fields of a model's configuration that say only where it came from.
_DEEPSEEK = re.compile("(DeepseekV(2|3|32)|AXK1)ForCausalLM|DeepSeekMTPModel")
_WHEREABOUTS = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}


def describe_engine(
    config: "VllmConfig", groups: Sequence[Group], chunk: int, namespace: str, former: bool = False
) -> str:
    """All that decides KV bytes but the weights, as JSON. It names no path, rank or process.

    The `former` description differs only for a model that has rewritten its configuration. Stored
    chunks may have keys from it, so they are still read."""
    speculative, drafts = config.speculative_config, compat.drafts(config)
    return canonical(
        {
            # A release may reorder a model's K, or repack a page, and say nothing.
            "vllm": compat.VERSION,
            "models": [_describe_model(model, former) for model in _models(config)],
            "draft": speculative.method if speculative and drafts.has_model else None,
            "lookahead": drafts.lookahead,
            "cache": pick(config.cache_config, _CACHE_SETTINGS),
            "attention": pick(getattr(config, "attention_config", None), _ATTENTION_SETTINGS),
            "groups": [group.identity() for group in groups],
            "chunk_tokens": chunk,
            "namespace": namespace,
        }
    )


def digest_weights(config: "VllmConfig", shared: MemoFolder | None = None) -> str:
    """Names the weights by their files' contents. It reads every file whose digest is kept neither
    in the user's cache folder nor in `shared`, so it belongs on a thread."""
    load = config.load_config
    loaders = [load, getattr(config.speculative_config, "draft_load_config", None) or load]
    for loader in map(compat.load_format, loaders):
        if loader not in FILE_LOADERS:
            raise Unkeyable(f"the {loader} loader reads weights that UCM cannot see")
    digests = []
    for model in _models(config):
        if getattr(model, "model_weights", None):
            raise Unkeyable("the weights come from remote storage")
        local = os.path.isdir(model.model)
        folder = Path(model.model) if local else _snapshot(model, load.download_dir)
        stamps = [stamp(file) for file in _weight_files(folder, compat.load_format(load))]
        # vLLM has read the files by now, so one that changed since its start may differ from what
        # it read. The hub's cache is exempt: it is filled during start-up, but never edited.
        if local and any(file.changed_ns > _started_ns(config) for file in stamps):
            raise Unkeyable(f"files in {folder} are newer than the engine's start")
        digests.append(digest_files(stamps, shared))
    # A folder can hold the weights twice, in formats that different loaders pick.
    return canonical([compat.load_format(load), load.ignore_patterns, digests])


def canonical(value: object) -> str:
    """JSON that is the same for equal values, in any process."""
    return json.dumps(_plain(value), sort_keys=True)


def _plain(value: object) -> object:
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, dict):
        return {str(k): _plain(v) for k, v in value.items() if k not in _WHEREABOUTS}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(canonical, value))
    return value if isinstance(value, str | int | float | None) else str(value)


def pick(source: object, names: Sequence[str]) -> dict[str, object]:
    """The named attributes that are set, so that adding a later vLLM's name changes no key."""
    found = {name: getattr(source, name, None) for name in names}
    return {name: value for name, value in found.items() if value is not None}


def _models(config: "VllmConfig") -> list["ModelConfig"]:
    """The model, and the draft model if there is one."""
    speculative = config.speculative_config if compat.drafts(config).has_model else None
    draft = speculative.draft_model_config if speculative else None
    return [config.model_config, draft] if draft else [config.model_config]


def _describe_model(model: "ModelConfig", former: bool) -> dict[str, object]:
    text = canonical(model.hf_config)
    if not former and _rewrites_rope(model):
        text = re.sub('"rope_type": "deepseek_(yarn|llama_scaling)"', '"rope_type": "yarn"', text)
    # These kinds of RoPE choose their frequencies by the longest sequence allowed.
    by_length = any(f'"{kind}"' in text for kind in ("longrope", "su", "dynamic"))
    return {
        "config": text,
        "max_model_len": model.max_model_len if by_length else None,
        "media": pick(model.multimodal_config, _MEDIA_SETTINGS),
        **pick(model, _MODEL_SETTINGS),
    }


def _rewrites_rope(model: "ModelConfig") -> bool:
    """vLLM's DeepSeek layers turn any scaled RoPE into a kind of their own, chosen by the other
    parameters, and write that into the configuration. It shows here only if the worker runs in the
    scheduler's process, as with one rank."""
    is_vllms = str(getattr(model.model_impl, "value", model.model_impl)) in ("auto", "vllm")
    return is_vllms and model.use_mla and any(map(_DEEPSEEK.fullmatch, model.architectures))


def _snapshot(model: "ModelConfig", download_dir: str | None) -> Path:
    """The hub's folder for the revision that was loaded."""
    revision = getattr(model.hf_config, "_commit_hash", None) or model.revision
    names = ("model.safetensors", "model.safetensors.index.json", "config.json", "params.json")
    with suppress(ValueError):  # Not the name of a repository.
        for name in () if vllm.envs.VLLM_USE_MODELSCOPE else names:
            found = try_to_load_from_cache(model.model, name, download_dir, revision)
            if isinstance(found, str):
                return Path(found).parent
    raise Unkeyable(f"UCM cannot find the weight files of {model.model}")


def _weight_files(folder: Path, loader: str) -> list[Path]:
    files = sorted(file for file in folder.iterdir() if file.is_file())
    weights = [f for f in files if f.suffix == ".safetensors" and loader != "pt"]
    weights = weights or [f for f in files if f.suffix in (".bin", ".pt")]
    if not weights:
        raise Unkeyable(f"{folder} holds no weight files")
    # An index picks among the weights, and a model may bring its own code, scales and processor.
    beside = (
        ".index.json",
        "quant_config.json",
        "quantize_config.json",
        "processor_config.json",
        ".py",
    )
    return weights + [file for file in files if file.name.endswith(beside)]


def _started_ns(config: "VllmConfig") -> int:
    # vLLM names an instance after the time at which its configuration was made.
    if config.instance_id.isdigit() and len(config.instance_id) >= 19:
        return int(config.instance_id)
    return int(psutil.Process().create_time() * 1e9)
