"""Works out the bytes of KV that a model has for one token, from its `config.json`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from ucm.simulation.requests import TraceError

MAX_CONFIG_BYTES = 16 << 20
MAX_DIMENSION = 1 << 20

# Each of these fields marks a cache whose size the usual formula would get wrong.
_UNUSUAL_FIELDS = (
    "attn_layer_indices",
    "attn_layer_period",
    "block_configs",
    "compress_ratios",
    "hybrid_override_pattern",
    "index_head_dim",
    "layers_block_type",
    "linear_attn_config",
    "multi_query",
    "multi_query_attention",
    "num_kv_shared_layers",
)
# These do too, unless `layer_types` says which layers have full attention.
_HYBRID_FIELDS = ("attention_chunk_size", "full_attention_interval", "sliding_window_pattern")


def bytes_per_token(model: str, value_bytes: int) -> int:
    """Return a token's bytes in the layers of full attention. A replay counts no other layers.

    `model` is a folder, its `config.json`, or a name on the Hugging Face Hub. `value_bytes` is the
    size of one number in the cache.
    """
    try:
        config = _read_config(model)
        return _count_full_layers(config) * _values_per_layer(config) * value_bytes
    except (OSError, ValueError, RecursionError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise TraceError(f"--model {model}: {cause}; give --bytes-per-token instead") from None


def _read_config(model: str) -> Mapping[str, object]:
    path = Path(os.path.expanduser(model))
    if path.is_dir():
        path = path / "config.json"
    elif not path.exists():
        path = _download_config(model)
    with path.open("rb") as file:
        config = json.loads(file.read(MAX_CONFIG_BYTES))
    if isinstance(config, dict):
        config = config.get("text_config") or config  # A multimodal model nests its decoder's.
    if not isinstance(config, dict):
        raise ValueError("its config is no JSON object")
    return config


def _download_config(model: str) -> Path:
    if model.startswith(("/", ".", "~")):
        raise FileNotFoundError("there is no such folder or file")
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, "config.json"))


def _count_full_layers(config: Mapping[str, object]) -> int:
    kinds = config.get("layer_types")
    unusual = _UNUSUAL_FIELDS if kinds else _UNUSUAL_FIELDS + _HYBRID_FIELDS
    for name in unusual:
        if config.get(name):
            raise ValueError(f"its config has {name}, so its cache has no usual shape")
    if not isinstance(kinds, list) or not kinds:
        if config.get("sliding_window") and config.get("use_sliding_window", True):
            raise ValueError("its config has sliding_window, but does not say for which layers")
        return _dimension(config, "num_hidden_layers")
    count = kinds.count("full_attention") + kinds.count("attention")
    if not count:
        raise ValueError("none of its layers has full attention")
    return count


def _values_per_layer(config: Mapping[str, object]) -> int:
    if config.get("kv_lora_rank"):  # Latent attention keeps one vector for all heads.
        return _dimension(config, "kv_lora_rank") + _dimension(config, "qk_rope_head_dim")
    heads = _dimension(config, "num_attention_heads")
    kv_heads = _dimension(config, "num_key_value_heads", default=heads)
    usual_size = None if config.get("head_dim") else _dimension(config, "hidden_size") // heads
    key_size = _dimension(config, "head_dim", default=usual_size)
    return kv_heads * (key_size + _dimension(config, "v_head_dim", default=key_size))


def _dimension(config: Mapping[str, object], name: str, default: int | None = None) -> int:
    value = config.get(name) or default
    if type(value) is not int or not 0 < value <= MAX_DIMENSION:
        raise ValueError(f"its config has no whole number for {name}")
    return value
