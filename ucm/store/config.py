"""Fits the settings to this host: the defaults, and the checks that need the real machine."""

import logging
import os
import shutil
from concurrent.futures import TimeoutError as FutureTimeout
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ucm import runtime
from ucm.settings import MIB, SettingError, Settings, cache_home, format_size
from ucm.store import chunk, host
from ucm.store.core.disk import client_folders
from ucm.store.core.disk.files import estimate_size, walk
from ucm.store.core.remote import backends
from ucm.store.key_file import check_apart
from ucm.terminal import printable

log = logging.getLogger("vllm.ucm")

MAX_BASE_POOL = 32 << 30  # Bytes. Only a large cache on the devices makes the default pool larger.
MAX_DEFAULT_QUOTA = 1 << 40  # Bytes.
MEMORY_SHARE = 0.9  # The part of the memory allowed that the pool may take.
FOLDER_TIMEOUT = 10.0  # Seconds.
PIN_SHARE = 0.2  # The part of the pool that pins may hold. Beside leases, it leaves room for saves.
USUAL_ACCELERATORS = 8  # Assumed of a host whose accelerators cannot be counted.

ON_OVERLAY = "lies on the container's own layer, which is slow and is deleted with the container"


class DeviceCache(NamedTuple):
    """An engine's own KV cache."""

    size: int  # Bytes of distinct KV that its devices hold.
    devices: int  # Accelerators that it uses. 0 for a CPU engine.


@dataclass(frozen=True)
class Tiers:
    cpu_size: int
    disk_path: tuple[str, ...]  # Empty when the disk tier is off.
    disk_size: int
    remote_url: str = field(default="", repr=False)
    max_age: float = 0.0
    pin_size: int = 0
    max_pin_time: float = 0.0
    threads: int = 0  # Reads at a time, and writes, in place of each tier's own. For benchmarks.
    key_file: str = ""
    tenant_share: float = 0.0
    disk_writes_per_day: int = 0
    borrows_in: str = ""  # For a `Client` in the default folder; see disk/client_folders.py.
    invalidation_folders: tuple[str, ...] = ()  # Outside the disk tier; see cache/condemned.py.

    def __str__(self) -> str:
        disk = f"{format_size(self.disk_size)} in {', '.join(self.disk_path)}"
        local = f"memory {format_size(self.cpu_size)}, disk {disk if self.disk_path else 'off'}"
        remote = f", remote {backends.public(self.remote_url)}" if self.remote_url else ""
        return printable(local + remote) + (", encrypted" if self.key_file else "")


def size_tiers(
    settings: Settings, device_cache: DeviceCache | None = None, for_client: bool = False
) -> Tiers:
    allowed, url = host.memory_limit(), settings.remote_url
    try:
        if url:
            backends.find_tier(url)
    except ValueError as error:
        raise SettingError(f"UCM setting remote_url: {error}") from None
    cpu_size = settings.cpu_size or _default_pool(allowed, device_cache)
    if cpu_size > allowed * MEMORY_SHARE:
        raise SettingError(
            f"UCM setting cpu_size: {format_size(cpu_size)} is more than 90% of the "
            f"{format_size(allowed)} that this host or container allows"
        )
    if settings.pin_size > cpu_size * PIN_SHARE:
        raise SettingError(
            f"UCM setting pin_size: {format_size(settings.pin_size)} is more than a fifth of "
            f"cpu_size, which is {format_size(cpu_size)}"
        )
    if url and settings.max_age:
        log.warning(
            "UCM reads nothing past max_age from a remote tier, but only that tier deletes it"
        )
    if device_cache and device_cache.devices and cpu_size < device_cache.size:
        log.warning(
            "UCM's memory tier, %s, is smaller than the %s of KV on the engine's devices, so it "
            "will hold little that they lack. Raise cpu_size.",
            format_size(cpu_size),
            format_size(device_cache.size),
        )
    lifetimes = (settings.max_age, settings.pin_size, settings.max_pin_time)
    if settings.key_file:
        check_apart(settings.key_file)
    home = _find_home()
    folders, quota = _size_disk(settings, home, for_client)
    is_in_home = isinstance(home, Path) and any(Path(each).is_relative_to(home) for each in folders)
    return Tiers(
        *(cpu_size, folders, quota, url, *lifetimes),
        key_file=settings.key_file,
        tenant_share=settings.tenant_share,
        disk_writes_per_day=settings.disk_writes_per_day,
        borrows_in=str(home) if for_client and is_in_home else "",
        invalidation_folders=_invalidation_folders(settings, home) if folders or url else (),
    )


def check_shared(settings: Settings) -> None:
    """For a client of `ucm serve`. To ignore these would keep data as was not meant."""
    for name in ("max_age", "key_file"):
        if getattr(settings, name):
            raise SettingError(f"UCM setting {name}: with `server`, give it to `ucm serve`")


def _find_home() -> Path | OSError:
    """The default folder, or why there is none."""
    try:
        return runtime.spawn(cache_home).result(FOLDER_TIMEOUT)
    except FutureTimeout:
        return OSError(f"the default folder did not answer in {FOLDER_TIMEOUT:g} s")
    except OSError as error:
        return error


def _invalidation_folders(settings: Settings, home: Path | OSError) -> tuple[str, ...]:
    """Places that the next store will probably have too. The home folder outlasts a reboot, but it
    may lie on the very disk that takes no writes."""
    if settings.server:
        return (f"{settings.server}.condemned",)
    temporary = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    folders = [f"{temporary}/ucm-{os.geteuid()}-condemned"]
    if isinstance(home, Path):
        folders.append(str(home / "condemned"))
    return tuple(folders)


def _default_pool(allowed: int, device_cache: DeviceCache | None) -> int:
    """Twice the devices' cache. Each accelerator may have an engine with a store of its own, so an
    engine takes at most its devices' share of half of the host's memory, and of the container's."""
    size = min(allowed // 10, MAX_BASE_POOL)
    if device_cache and (devices := device_cache.devices):
        in_host = max(host.installed_accelerators() or USUAL_ACCELERATORS, devices)
        in_container = max(host.visible_accelerators() or in_host, devices)
        share = devices * min(host.physical_memory() // in_host, allowed // in_container) // 2
        size = max(size, min(2 * device_cache.size, share))
    return size // MIB * MIB


def _size_disk(
    settings: Settings, home: Path | OSError, for_client: bool
) -> tuple[tuple[str, ...], int]:
    if settings.disk_size == 0:
        return (), 0

    def open_folders() -> tuple[tuple[str, ...], int]:
        folders = settings.disk_path or (_default_folder(settings, home, for_client),)
        return folders, _open_folders(folders, bool(settings.key_file))

    try:
        folders, quota = runtime.spawn(open_folders).result(FOLDER_TIMEOUT)
    except (OSError, FutureTimeout) as error:
        named = ", ".join(settings.disk_path or ["the default folder"])
        cause = printable(str(error) or f"{named} did not answer in {FOLDER_TIMEOUT:g} s")
        if settings.disk_path or settings.disk_size:
            raise SettingError(f"UCM setting disk_path: {cause}") from None
        log.warning("UCM has no disk tier: %s. Set disk_path to turn it on.", cause)
        return (), 0
    return folders, settings.disk_size or quota


def _default_folder(settings: Settings, home: Path | OSError, for_client: bool) -> str:
    if isinstance(home, OSError):
        raise home
    if not for_client:
        return str(home)
    home.mkdir(0o700, parents=True, exist_ok=True)
    own = home / client_folders.name_for(settings.disk_size, settings.max_age)
    if not own.is_dir() and not os.access(home, os.W_OK):
        return str(home)  # It can still be read, and nothing in it can be deleted.
    own.parent.mkdir(0o700, exist_ok=True)
    return str(own)


def _open_folders(folders: tuple[str, ...], is_encrypted: bool) -> int:
    """Create the folders, and return the default quota."""
    if len(set(map(os.path.realpath, folders))) < len(folders):
        raise OSError("two of the paths lead to one folder")
    shares: dict[int, int] = {}
    kind = chunk.FOLDERS[chunk.ENCRYPTED_MAGIC if is_encrypted else chunk.MAGIC]
    for folder in folders:
        if os.path.exists(folder) and not os.path.isdir(folder):
            raise NotADirectoryError(f"{folder} is not a folder")
        os.makedirs(folder, 0o700, exist_ok=True)
        if host.is_on_overlay(folder):
            message = "UCM's disk tier, %s, %s. Put disk_path on a volume."
            log.warning(message, printable(folder), ON_OVERLAY)
        plain = os.path.join(folder, chunk.PLAIN.folder)
        if is_encrypted and any(walk([plain], tidy=False)):
            log.warning(
                "UCM neither reads nor deletes the unencrypted chunks in %s", printable(plain)
            )
        usage = shutil.disk_usage(folder)
        share = usage.total // 10
        if usage.free // 2 < share:  # UCM's own files count as free, or each start would shrink it.
            own = estimate_size(os.path.join(folder, kind))
            share = min(share, (usage.free + own) // 2)
        shares[os.stat(folder).st_dev] = share
    return max(MIB, min(min(shares.values()) * len(shares), MAX_DEFAULT_QUOTA))
