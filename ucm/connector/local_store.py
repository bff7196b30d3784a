"""Finds or starts the store of the host that this process runs on."""

import hashlib
import re
from dataclasses import astuple
from typing import TYPE_CHECKING

from ucm.connector import compat
from ucm.kernels.host_memory import has_unified_memory
from ucm.settings import Settings
from ucm.store import handshake
from ucm.store.config import DeviceCache, check_shared, size_tiers
from ucm.store.connection import Channel, Wire
from ucm.terminal import printable

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig


class LocalStore:
    """The shared store that the settings name, or else a private one for the engine `engine_id`.

    The constructor raises SettingError for settings that this host cannot meet.
    """

    def __init__(
        self,
        config: "VllmConfig",
        cache_config: "KVCacheConfig",
        settings: Settings,
        engine_id: str,
    ) -> None:
        self._tiers = None
        if settings.server:
            check_shared(settings)
        else:
            device_cache = DeviceCache(
                *compat.device_cache(config, cache_config), has_unified_memory()
            )
            self._tiers = size_tiers(settings, device_cache)
        self._address = settings.server or _private_address(engine_id, settings)
        self.description = printable(str(self._tiers or f"the store at {settings.server}"))

    def connect(self) -> Channel:
        """Connect, and first start the store if it is private. This blocks, so use a thread."""
        return Wire(self._address, self._tiers)


def _private_address(engine_id: str, settings: Settings) -> str:
    """Return an address on which all data-parallel ranks of an engine agree, to use one server."""
    name = repr((re.sub(r"(_dp\d+)+$", "", engine_id), astuple(settings)))
    return handshake.address_of(hashlib.sha256(name.encode()).hexdigest()[:32])
