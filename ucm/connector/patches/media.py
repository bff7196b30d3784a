"""Keeps `--enable-mm-embeds` as the operator has set it.

vLLM turns it on for any connector that may load, because a decoder gets embeddings from its
prefiller. It calls that option unsafe for untrusted clients, and UCM has no use for it.
"""

import functools
from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig

METHOD = "_resolve_mm_embedding_inputs"


def keep_mm_embeds_as_set() -> None:
    """Patch VllmConfig, unless that is done already. Engines with other connectors are unaffected.

    This patches the class and not an object, because vLLM decides while it builds the config.
    """
    resolve = getattr(VllmConfig, METHOD, None)
    if resolve is None or hasattr(resolve, "keeps_mm_embeds"):
        return

    @functools.wraps(resolve)
    def as_without_ucm(config: VllmConfig) -> None:
        transfer_config = config.kv_transfer_config
        if transfer_config and _is_only_ucm(vars(transfer_config)):
            config.kv_transfer_config = None
        try:
            resolve(config)
        finally:
            config.kv_transfer_config = transfer_config

    vars(as_without_ucm)["keeps_mm_embeds"] = True
    setattr(VllmConfig, METHOD, as_without_ucm)


def _is_only_ucm(transfer_config: Mapping[str, Any]) -> bool:
    if transfer_config.get("kv_connector") == "MultiConnector":
        members = transfer_config.get("kv_connector_extra_config", {}).get("connectors", ())
        return all(map(_is_only_ucm, members))
    return transfer_config.get("kv_connector") == "UCMConnector"
