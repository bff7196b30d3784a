"""Fits the settings to this host: the defaults, and the checks that need the real machine."""

import logging
import os
import shutil
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ucm import runtime
from ucm.settings import MIB, SettingError, Settings, cache_home, format_size
from ucm.store.tiers.disk.files import ChunkFiles
from ucm.store.tiers.remote import backends

log = logging.getLogger("vllm.ucm")

MAX_DEFAULT_POOL = 32 << 30
MAX_DEFAULT_QUOTA = 1 << 40
FOLDER_TIMEOUT = 10.0
PIN_SHARE = 0.2  # Of the pool. With the share of leases, that still leaves room for saves.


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

    def __str__(self) -> str:
        disk = f"{format_size(self.disk_size)} in {', '.join(self.disk_path)}"
        local = f"memory {format_size(self.cpu_size)}, disk {disk if self.disk_path else 'off'}"
        return f"{local}, remote {backends.public(self.remote_url)}" if self.remote_url else local


def size_tiers(settings: Settings) -> Tiers:
    allowed, url = memory_limit(), settings.remote_url
    try:
        if url:
            backends.find_tier(url)
    except ValueError as error:
        raise SettingError(f"UCM setting remote_url: {error}") from None
    cpu_size = settings.cpu_size or min(allowed // 10 // MIB * MIB, MAX_DEFAULT_POOL)
    if cpu_size > allowed * 0.9:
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
    lifetimes = (settings.max_age, settings.pin_size, settings.max_pin_time)
    folders, quota = _size_disk(settings)
    return Tiers(cpu_size, folders, quota, url, *lifetimes)


def _size_disk(settings: Settings) -> tuple[tuple[str, ...], int]:
    if settings.disk_size == 0:
        return (), 0
    folders = settings.disk_path or (str(cache_home()),)
    try:
        quota = runtime.spawn(lambda: _open_folders(folders)).result(FOLDER_TIMEOUT)
    except (OSError, FutureTimeout) as error:
        cause = str(error) or f"{', '.join(folders)} did not answer in {FOLDER_TIMEOUT:g} s"
        if settings.disk_path or settings.disk_size:
            raise SettingError(f"UCM setting disk_path: {cause}") from None
        log.warning("UCM has no disk tier: %s. Set disk_path to turn it on.", cause)
        return (), 0
    return folders, settings.disk_size or quota


def memory_limit(root: Path = Path("/")) -> int:
    """The least of the host's memory and the limits of this process's cgroup and its parents."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in ("", "memory"):  # Versions 2 and 1.
            name = "memory.limit_in_bytes" if controller else "memory.max"
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                file = root / "sys/fs/cgroup" / controller / folder / name
                with suppress(OSError, ValueError):  # No such level, or "max".
                    limits.append(int(file.read_text()))
    return min(limits)


def _open_folders(folders: tuple[str, ...]) -> int:
    """Create the folders, and return the default quota."""
    if len(set(map(os.path.realpath, folders))) < len(folders):
        raise OSError("two of the paths lead to one folder")
    shares: dict[int, int] = {}
    for folder in folders:
        if os.path.exists(folder) and not os.path.isdir(folder):
            raise NotADirectoryError(f"{folder} is not a folder")
        os.makedirs(folder, 0o700, exist_ok=True)
        usage = shutil.disk_usage(folder)
        share = usage.total // 10
        if usage.free // 2 < share:  # UCM's own files count as free, or each start would shrink it.
            share = min(share, (usage.free + ChunkFiles([folder]).estimate_size()) // 2)
        shares[os.stat(folder).st_dev] = share
    return max(MIB, min(min(shares.values()) * len(shares), MAX_DEFAULT_QUOTA))
