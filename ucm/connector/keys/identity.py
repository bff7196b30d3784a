"""What an engine's keys start from: its weights, and every setting that decides KV bytes."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import vllm
from huggingface_hub import try_to_load_from_cache
from vllm.model_executor.models import registry

from ucm.connector import compat
from ucm.connector.keys.file_digests import Stamp, Unkeyable, digest_files, stamp
from ucm.connector.keys.memos import MemoFolder
from ucm.connector.keys.paths import find_redirection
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
# These read the files that `model.safetensors.index.json` lists, or without it all safetensors.
_INDEX_LOADERS = {"fastsafetensors", "hf", "instanttensor", "safetensors"}
# vLLM's default. It decides only what is downloaded, and the files that are there are hashed.
_IGNORE_PATTERNS = ["original/**/*"]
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
# Fields of a model's configuration that say only where it came from.
_WHEREABOUTS = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}


def describe_engine(
    config: "VllmConfig",
    groups: Sequence[Group],
    chunk: int,
    namespace: str,
    variables: Mapping[str, str] | None = None,
) -> str:
    """All that may decide KV bytes but the weights, as JSON. It names no path, rank or process.
    `variables` are those of the workers' environment that decide KV bytes."""
    speculative, drafts = config.speculative_config, compat.drafts(config)
    # Most engines have neither, and their description must stay that of format 1.
    unusual = {"variables": variables, "replaced_models": _replaced_models(config)}
    return canonical(
        {
            # A release may reorder a model's K, or repack a page, and say nothing.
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


def digest_weights(config: "VllmConfig", shared: MemoFolder | None = None) -> str:
    """Names the weights by their files' contents. It reads every file whose digest is kept neither
    in the user's cache folder nor in `shared`, so it belongs on a thread."""
    load = config.load_config
    loaders = [load, getattr(config.speculative_config, "draft_load_config", None) or load]
    for loader in map(compat.load_format, loaders):
        if loader not in FILE_LOADERS:
            raise Unkeyable(f"the {loader} loader reads weights that UCM cannot see")
    digests, loader_name = [], "auto"
    for model in models_of(config):
        if getattr(model, "model_weights", None):
            raise Unkeyable("the weights come from remote storage")
        local = os.path.isdir(model.model)
        folder = Path(model.model) if local else _snapshot(model, config)
        stamps = [stamp(file) for file in _weight_files(folder, compat.load_format(load))]
        if local:  # The hub's cache is filled during start-up, but never edited.
            _check_unchanged(folder, stamps, _started_ns(config))
        digests.append(digest_files(stamps, shared))
        loader_name = _choice_of_files(folder, compat.load_format(load)) or loader_name
    return canonical([loader_name, _IGNORE_PATTERNS, digests])


def with_own_loader(weights: str, config: "VllmConfig") -> str:
    """The name that goes with a whole description: it has the loader as it was given."""
    before, files, digest = weights.partition(" files ")
    if not files or "model_id " in before:
        return weights
    load = config.load_config
    own = [compat.load_format(load), load.ignore_patterns, json.loads(digest)[2]]
    return before + files + canonical(own)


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


def models_of(config: "VllmConfig") -> list["ModelConfig"]:
    """The model, and the draft model if there is one."""
    speculative = config.speculative_config if compat.drafts(config).has_model else None
    draft = speculative.draft_model_config if speculative else None
    return [config.model_config, draft] if draft else [config.model_config]


def depends_on_length(model_config: str) -> bool:
    """These kinds of RoPE choose their frequencies by the longest sequence allowed."""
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
    """Those of vLLM's own architectures that a plugin has given a class of its own, each with that
    class's module. A vendor's plugin is left out: its caches have encodings of their own."""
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


def _check_unchanged(folder: Path, files: Sequence[Stamp], started_ns: int) -> None:
    """vLLM has read the files by now. Whatever has changed since its start may differ from what it
    read. Call this after taking the stamps, which reveal any later change."""
    if any(file.changed_ns > started_ns for file in files):
        raise Unkeyable(f"files in {folder} are newer than the engine's start")
    for file in files:
        if moved := find_redirection(Path(file.path), started_ns):
            raise Unkeyable(f"{moved} was replaced after the engine's start")
    # vLLM prefers safetensors, so it may have read some that have been deleted since.
    has_safetensors = any(file.path.endswith(".safetensors") for file in files)
    if not has_safetensors and folder.stat().st_mtime_ns > started_ns:
        raise Unkeyable(f"{folder} has changed since the engine's start")


def _snapshot(model: "ModelConfig", config: "VllmConfig") -> Path:
    """The hub's folder for the revision that was loaded."""
    if commit := getattr(model.revision, "resolved", None):  # Newer versions load by commit.
        return _cached_folder(model.model, config.load_config.download_dir, commit)
    # Older versions load by the name of a branch, which any other download may have moved since.
    folder = _cached_folder(model.model, config.load_config.download_dir, model.revision)
    if commit := getattr(model.hf_config, "_commit_hash", None):
        has_moved = commit != folder.name
    else:
        branch = folder.parent.parent / "refs" / (model.revision or "main")
        was_written = branch.exists() and branch.stat().st_ctime_ns > _started_ns(config)
        has_moved = was_written and len(os.listdir(folder.parent)) > 1
    if has_moved:
        raise Unkeyable(f"{model.model} got another revision while the engine started")
    return folder


def _cached_folder(repository: str, download_dir: str | None, revision: str | None) -> Path:
    names = ("model.safetensors", "model.safetensors.index.json", "config.json", "params.json")
    with suppress(ValueError):  # Not the name of a repository.
        for name in () if vllm.envs.VLLM_USE_MODELSCOPE else names:
            found = try_to_load_from_cache(repository, name, download_dir, revision)
            if isinstance(found, str):
                return Path(found).parent
    raise Unkeyable(f"UCM cannot find the weight files of {repository}")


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


def _choice_of_files(folder: Path, loader: str) -> str | None:
    """A folder can hold the weights twice, in formats that different loaders pick. None if this
    loader reads the same of the `_weight_files` as `auto` would."""
    names = {file.name for file in _weight_files(folder, loader)}
    tensors = {name for name in names if name.endswith(".safetensors")}
    if not tensors:
        return loader if loader == "pt" and any(name.endswith(".bin") for name in names) else None
    if len(tensors) > 1 and any(name.startswith("consolidated") for name in tensors):
        return "hf" if loader in _INDEX_LOADERS else loader
    if loader == "runai_streamer" and (index := folder / "model.safetensors.index.json").exists():
        listed = set(json.loads(index.read_bytes())["weight_map"].values())
        return None if listed == tensors else loader  # It reads every file, listed or not.
    return None


def _started_ns(config: "VllmConfig") -> int:
    # vLLM names an instance after the time at which its configuration was made.
    if config.instance_id.isdigit() and len(config.instance_id) >= 19:
        return int(config.instance_id)
    return int(psutil.Process().create_time() * 1e9)
