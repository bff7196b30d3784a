"""The vLLM connector.

vLLM imports this package in every process, even when UCM is not switched on. So it imports nothing
until vLLM asks for `UCMConnector`.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ucm.connector.connector import UCMConnector

__all__ = ["UCMConnector"]


def __getattr__(name: str) -> Any:
    """Choose the connector class that fits the installed vLLM and its platform."""
    if name == "UCMConnector":
        from ucm.connector import compat, connector
        from ucm.connector.patches.media import keep_mm_embeds_as_set

        keep_mm_embeds_as_set()  # `register` has not run if vLLM loads no plugins.
        if compat.IS_LEGACY:
            compat.require_v1_engine()
            from ucm.connector.patches import legacy

            return legacy.LegacyConnector
        if compat.is_plugin():
            from ucm.connector.patches import plugin

            return plugin.PluginConnector
        return connector.UCMConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def register() -> None:
    """Register UCM with vLLM. This plugin entry point makes `kv_connector_module_path` optional."""
    from contextlib import suppress
    from importlib.util import find_spec

    with suppress(ImportError):  # This vLLM may be too old for UCM.
        from ucm.connector.patches.media import keep_mm_embeds_as_set

        keep_mm_embeds_as_set()
    if find_spec("vllm_ascend"):
        # vllm-ascend registers this name for another project, and would raise if it were taken.
        return
    with suppress(ImportError, ValueError):  # vLLM may be too old, or know the name already.
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        KVConnectorFactory.register_connector("UCMConnector", __name__, "UCMConnector")
