"""Translates the settings of ModelEngine-Group/unified-cache-management into UCM's.

docs/moving.md describes the translation. Below, that project is called the other project.
"""

import difflib
from collections.abc import Mapping
from typing import Any

from ucm.setting_hints import MISSPELLING_CUTOFF
from ucm.settings import PARSERS, SettingError, read_yaml

# These are the other project's keys.
_FILE = "UCM_CONFIG_FILE"
_LIST = "ucm_connectors"
_NAME = "ucm_connector_name"
_CONFIG = "ucm_connector_config"

# These are the kinds of its stores and pipelines that UCM can replace. The first is the default.
_STORES = ("UcmNfsStore", "UcmPipelineStore")
_PIPELINES = ("Cache|Posix", "Posix", "Cache|Ds3fs", "Cache|Empty")

# These keys change what an engine computes or records, so they cannot just be ignored.
_FEATURES = (
    "ucm_sparse_config",
    "hit_ratio",
    "use_lite",
    "enable_record_traces",
    "use_inference_duration_monitor",
)


def translate(given: Mapping[str, Any]) -> tuple[Mapping[str, Any], list[str]]:
    """Return UCM's settings for `given`, and the keys in it that have no meaning here.

    UCM's own keys may stand beside the other project's, and take precedence.
    """
    if not given.keys() & {_FILE, _LIST, _NAME, _CONFIG, *_FEATURES}:
        return given, []
    rest = dict(given)
    path = rest.pop(_FILE, None)
    if path:
        rest = read_yaml(path, _FILE, _load) | rest
    for key in _FEATURES:
        value = rest.pop(key, None)
        if value or (key == "hit_ratio" and value is not None):
            raise SettingError(f"UCM setting {key}: this UCM is a prefix cache, and lacks that")
    settings, ignored = _translate_store(*_pop_store(rest))
    # A misspelling of one of UCM's keys is passed on too, so that `read_settings` refuses it.
    ours = {
        key: value
        for key, value in rest.items()
        if difflib.get_close_matches(str(key), PARSERS, cutoff=MISSPELLING_CUTOFF)
    }
    return settings | ours, [f"{key!s:.80}" for key in (*ignored, *rest) if key not in ours]


def _load(text: str) -> dict[Any, Any]:
    import yaml

    values = yaml.safe_load(text) or {}
    if not isinstance(values, dict):
        raise ValueError("must hold `key: value` lines")
    return values


def _pop_store(given: dict[Any, Any]) -> tuple[Any, dict[Any, Any]]:
    """Take the store's name and config out of `given`, where they stand in a list or directly."""
    inline = {key: given.pop(key) for key in (_NAME, _CONFIG) if key in given}
    match given.pop(_LIST, None) or [inline]:
        case [dict(store)]:
            config = store.get(_CONFIG) or {}
            if isinstance(config, dict):
                return store.get(_NAME, _STORES[0]), dict(config)
    raise SettingError(f"UCM setting {_LIST}: must list one {_NAME} with its {_CONFIG}")


def _translate_store(name: Any, config: dict[Any, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Return UCM's settings for one store, and the keys of its `config` that were not used."""
    pipeline = config.pop("store_pipeline", _PIPELINES[0])
    _require_one_of(_STORES, _NAME, name)
    _require_one_of(_PIPELINES, "store_pipeline", pipeline)
    folders = config.pop("storage_backends", None)
    if isinstance(folders, str):
        folders = [folder for folder in folders.split(":") if folder]
    settings = {
        "disk_path": folders,
        "cpu_size": _pop_amount(config, "cache_buffer_capacity_gb", "GiB"),
        "disk_size": _pop_amount(config, "posix_capacity_gb", "GiB"),
        "load_timeout": _pop_amount(config, "timeout_ms", "ms", most=600_000),
    }
    if pipeline == "Cache|Empty":
        settings["disk_size"] = 0
    if config.get("io_direct") is True:  # UCM uses O_DIRECT anyway, wherever it can.
        del config["io_direct"]
    return {key: value for key, value in settings.items() if value not in (None, [])}, list(config)


def _require_one_of(known: tuple[str, ...], key: str, value: Any) -> None:
    if value not in known:
        shown = f"{value:.80}" if isinstance(value, str) else "that"
        raise SettingError(f"UCM setting {key}: this UCM lacks {shown}; use {' or '.join(known)}")


def _pop_amount(config: dict[Any, Any], key: str, unit: str, most: float = 1e9) -> str | None:
    """Take a number out of `config`, and return it with its `unit`, capped at `most`.

    In the other project 0 stands for the default, so it gives None.
    """
    try:
        value = float(config.pop(key, None) or 0)
        if value >= 0:
            return f"{min(value, most):f}{unit}" if value else None
    except (TypeError, ValueError, OverflowError):
        pass
    raise SettingError(f"UCM setting {key}: must be a number from 0 up")
