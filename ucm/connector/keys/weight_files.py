"""Finds the files from which vLLM has loaded the weights, and names the weights by their bytes."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import vllm
from huggingface_hub import try_to_load_from_cache

from ucm.connector import compat
from ucm.connector.keys.file_digests import Stamp, Unkeyable, digest_files, stamp
from ucm.connector.keys.identity import canonical, models_of
from ucm.connector.keys.memos import MemoFolder
from ucm.connector.keys.paths import find_redirection

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# These loaders of vLLM read the weights from files at the top of the model's folder.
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
# The name always has vLLM's default for `ignore_patterns`. That setting decides only what is
# downloaded, and the files that are there are hashed anyway.
_IGNORE_PATTERNS = ["original/**/*"]


def digest_weights(config: "VllmConfig", shared: MemoFolder | None = None) -> str:
    """Name the weights by the contents of their files. Raises Unkeyable if that is not possible.

    This reads every file whose digest is remembered neither in the user's cache folder nor in
    `shared`, so it belongs on a thread.
    """
    load = config.load_config
    loaders = [load, getattr(config.speculative_config, "draft_load_config", None) or load]
    for loader in map(compat.load_format, loaders):
        if loader not in FILE_LOADERS:
            raise Unkeyable(f"the {loader} loader reads weights that UCM cannot see")
    digests = []
    loader_name = "auto"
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
    """Return the weights' name with the loader settings as given, and not normalised.

    Roots that are made from a whole description use this name.
    """
    before, files, digest = weights.partition(" files ")
    if not files or "model_id " in before:
        return weights
    load = config.load_config
    own = [compat.load_format(load), load.ignore_patterns, json.loads(digest)[2]]
    return before + files + canonical(own)


def _check_unchanged(folder: Path, files: Sequence[Stamp], started_ns: int) -> None:
    """Raise Unkeyable if the files may differ from those that vLLM has read.

    vLLM has read them by now, so any change since its start is suspect. Call this after taking the
    stamps, which reveal any later change.
    """
    if any(file.changed_ns > started_ns for file in files):
        raise Unkeyable(f"files in {folder} are newer than the engine's start")
    for file in files:
        moved = find_redirection(Path(file.path), started_ns)
        if moved:
            raise Unkeyable(f"{moved} was replaced after the engine's start")
    # vLLM prefers safetensors, so it may have read some that have been deleted since.
    has_safetensors = any(file.path.endswith(".safetensors") for file in files)
    if not has_safetensors and folder.stat().st_mtime_ns > started_ns:
        raise Unkeyable(f"{folder} has changed since the engine's start")


def _snapshot(model: "ModelConfig", config: "VllmConfig") -> Path:
    """Return the folder in the hub's cache for the revision that was loaded."""
    commit = getattr(model.revision, "resolved", None)
    if commit:  # Newer versions of vLLM load by commit.
        return _cached_folder(model.model, config.load_config.download_dir, commit)
    # Older versions load by the name of a branch, which any other download may have moved since.
    folder = _cached_folder(model.model, config.load_config.download_dir, model.revision)
    commit = getattr(model.hf_config, "_commit_hash", None)
    if commit:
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
    if not vllm.envs.VLLM_USE_MODELSCOPE:
        with suppress(ValueError):  # The hub raises this for a string that names no repository.
            for name in names:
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
    """Return the loader's name if it reads other `_weight_files` than `auto` would, or else None.

    A folder can hold the weights twice, in formats that different loaders pick.
    """
    names = {file.name for file in _weight_files(folder, loader)}
    tensors = {name for name in names if name.endswith(".safetensors")}
    if not tensors:
        return loader if loader == "pt" and any(name.endswith(".bin") for name in names) else None
    if len(tensors) > 1 and any(name.startswith("consolidated") for name in tensors):
        return "hf" if loader in _INDEX_LOADERS else loader
    index = folder / "model.safetensors.index.json"
    if loader == "runai_streamer" and index.exists():
        listed = set(json.loads(index.read_bytes())["weight_map"].values())
        return None if listed == tensors else loader  # This loader reads every file, listed or not.
    return None


def _started_ns(config: "VllmConfig") -> int:
    """Return a time from before vLLM read the weights."""
    # vLLM names an instance after the time at which its configuration was made.
    if config.instance_id.isdigit() and len(config.instance_id) >= 19:
        return int(config.instance_id)
    return int(psutil.Process().create_time() * 1e9)
