"""Checks the settings for peers against this host, before a store starts."""

import ipaddress
import socket
from importlib.util import find_spec
from urllib.parse import urlsplit

from ucm.settings import SettingError, Settings

SCHEMES = ("valkey", "valkeys", "redis", "rediss")
LIBRARIES = ("nixl_cu12", "numpy", "psutil", "valkey")


def check(settings: Settings) -> None:
    """Raise SettingError unless `peer_directory` and `peer_address` can work here."""
    if not settings.peer_directory:
        raise SettingError("UCM setting peer_address: it needs peer_directory too")
    if not settings.peer_address:
        raise SettingError(
            "UCM setting peer_directory: it needs peer_address too, "
            "the IP address at which other hosts reach this one"
        )
    if urlsplit(settings.peer_directory).scheme not in SCHEMES:
        raise SettingError(
            f"UCM setting peer_directory: its scheme is none of {', '.join(SCHEMES)}"
        )
    if not all(map(find_spec, LIBRARIES)):
        raise SettingError(
            "UCM setting peer_directory: it needs: pip install 'unified-cache-manager[peers]'"
        )
    try:
        interface_of(settings.peer_address)
    except ValueError as error:
        raise SettingError(f"UCM setting peer_address: {error}") from None


def interface_of(address: str) -> str:
    """Return the name of the interface that has this address. Raises ValueError if none will do.

    NIXL can be told only an interface, and then listens on the first of its addresses.
    """
    import psutil  # Only the extra has this library.

    wanted = ipaddress.ip_address(address)
    family = socket.AF_INET if wanted.version == 4 else socket.AF_INET6
    for name, addresses in psutil.net_if_addrs().items():
        listed = [ipaddress.ip_address(each.address) for each in addresses if each.family == family]
        if wanted in listed[:1]:
            return name
        if wanted in listed:
            raise ValueError(f"NIXL can listen only on the first address of {name}, {listed[0]}")
    raise ValueError(f"no interface of this host has the address {address}")
