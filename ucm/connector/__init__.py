"""The vLLM connector. vLLM imports this in every process, also when UCM is not switched on, so
nothing loads until it is asked for."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ucm.connector.connector import UCMConnector

__all__ = ["UCMConnector"]


def __getattr__(name: str) -> Any:
    if name == "UCMConnector":
        from ucm.connector import compat, connector
        from ucm.connector.patches.media import keep_mm_embeds_as_set

        keep_mm_embeds_as_set()  # For a vLLM that loads no plugins.
        if compat.IS_LEGACY:
            compat.require_v1_engine()
            from ucm.connector.patches import legacy

            return legacy.UCMConnector
        if compat.is_plugin():
            from ucm.connector.patches import plugin

            return plugin.UCMConnector
        return connector.UCMConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def register() -> None:
    """The plugin entry point, which makes `kv_connector_module_path` optional."""
    from contextlib import suppress
    from importlib.util import find_spec

    with suppress(ImportError):  # Too old for UCM.
        from ucm.connector.patches.media import keep_mm_embeds_as_set

        keep_mm_embeds_as_set()
    if find_spec("vllm_ascend"):  # It registers this name for another project, and would raise.
        return
    with suppress(ImportError, ValueError):  # Too old for UCM, or registered already.
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        KVConnectorFactory.register_connector("UCMConnector", __name__, "UCMConnector")
