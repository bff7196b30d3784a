"""Reads the settings of ModelEngine-Group/unified-cache-management as UCM's."""

import difflib
from collections.abc import Mapping
from typing import Any

from ucm.settings import PARSERS, SettingError, read_yaml

_FILE, _LIST = "UCM_CONFIG_FILE", "ucm_connectors"
_NAME, _CONFIG = "ucm_connector_name", "ucm_connector_config"
_STORES = ("UcmNfsStore", "UcmPipelineStore")
_PIPELINES = ("Cache|Posix", "Posix", "Cache|Ds3fs", "Cache|Empty")
# These change what an engine computes or records, so they cannot just be ignored.
_FEATURES = (
    "ucm_sparse_config",
    "hit_ratio",
    "use_lite",
    "enable_record_traces",
    "use_inference_duration_monitor",
)


def translate(given: Mapping[str, Any]) -> tuple[Mapping[str, Any], list[str]]:
    """Returns UCM's settings, and the keys that have no meaning here. UCM's own keys may stand
    beside the other project's, and win."""
    if not given.keys() & {_FILE, _LIST, _NAME, _CONFIG, *_FEATURES}:
        return given, []
    rest = dict(given)
    if path := rest.pop(_FILE, None):
        rest = read_yaml(path, _FILE, _load) | rest
    for key in _FEATURES:
        if (value := rest.pop(key, None)) or (key == "hit_ratio" and value is not None):
            raise SettingError(f"UCM setting {key}: this UCM is a prefix cache, and lacks that")
    inline = {key: rest.pop(key) for key in (_NAME, _CONFIG) if key in rest}
    match rest.pop(_LIST, None) or [inline]:
        case [dict(store)] if isinstance(config := store.get(_CONFIG) or {}, dict):
            settings, ignored = _store(store.get(_NAME, _STORES[0]), dict(config))
        case _:
            raise SettingError(f"UCM setting {_LIST}: must list one {_NAME} with its {_CONFIG}")
    # A misspelt key of UCM's stays an error.
    ours = {k: v for k, v in rest.items() if difflib.get_close_matches(str(k), PARSERS, cutoff=0.8)}
    return settings | ours, [f"{key!s:.80}" for key in (*ignored, *rest) if key not in ours]


def _load(text: str) -> dict[Any, Any]:
    import yaml

    if not isinstance(values := yaml.safe_load(text) or {}, dict):
        raise ValueError("must hold `key: value` lines")
    return values


def _store(name: Any, config: dict[Any, Any]) -> tuple[dict[str, Any], list[Any]]:
    pipeline = config.pop("store_pipeline", _PIPELINES[0])
    for key, value, known in ((_NAME, name, _STORES), ("store_pipeline", pipeline, _PIPELINES)):
        if value not in known:
            shown = f"{value:.80}" if isinstance(value, str) else "that"
            raise SettingError(
                f"UCM setting {key}: this UCM lacks {shown}; use {' or '.join(known)}"
            )
    folders = config.pop("storage_backends", None)
    settings = {
        "disk_path": [f for f in folders.split(":") if f] if isinstance(folders, str) else folders,
        "cpu_size": _amount(config, "cache_buffer_capacity_gb", "GiB"),
        "disk_size": _amount(config, "posix_capacity_gb", "GiB"),
        "load_timeout": _amount(config, "timeout_ms", "ms", most=600_000),
    }
    if pipeline == "Cache|Empty":
        settings["disk_size"] = 0
    if config.get("io_direct") is True:  # As UCM does wherever it can.
        del config["io_direct"]
    return {key: value for key, value in settings.items() if value not in (None, [])}, list(config)


def _amount(config: dict[Any, Any], key: str, unit: str, most: float = 1e9) -> str | None:
    """0 stands for the default there."""
    try:
        if (value := float(config.pop(key, None) or 0)) >= 0:
            return f"{min(value, most):f}{unit}" if value else None
    except (TypeError, ValueError, OverflowError):
        pass
    raise SettingError(f"UCM setting {key}: must be a number from 0 up")
