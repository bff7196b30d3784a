"""Turns the settings into a store's configuration: the defaults and checks that need the host."""

import logging
import os
import shutil
from concurrent.futures import TimeoutError as FutureTimeout
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ucm import runtime
from ucm.settings import MIB, SettingError, Settings, cache_home, format_size
from ucm.store import chunk, host, peer_settings
from ucm.store.core.disk import client_folders
from ucm.store.core.disk.drives import count_drives
from ucm.store.core.disk.files import estimate_size, walk
from ucm.store.core.remote import backends
from ucm.store.key_file import check_in_subprocess
from ucm.terminal import printable

log = logging.getLogger("vllm.ucm")

# The default pool has at most this many bytes, unless the devices' own KV cache calls for more.
MAX_BASE_POOL = 32 << 30
# With unified memory, the default pool is this fraction of it. vLLM leaves only a tenth by default.
UNIFIED_FRACTION = 1 / 32
MAX_DEFAULT_QUOTA = 1 << 40  # The largest default for `disk_size`, in bytes.
MEMORY_FRACTION = 0.9  # The fraction of the host's or container's memory that the pool may take.
FOLDER_TIMEOUT = 10.0  # How many seconds start-up waits for a folder, whose mount may hang.
# The fraction of the pool that pins may hold. Together with leases, that leaves room for saves.
PIN_FRACTION = 0.2
USUAL_ACCELERATORS = 8  # A host whose accelerators cannot be counted is assumed to have this many.

ON_OVERLAY = "lies on the container's own layer, which is slow and is deleted with the container"


class DeviceCache(NamedTuple):
    """The size of an engine's own KV cache, from which the pool's default size follows."""

    size: int  # The bytes of KV on all of the engine's devices, counting replicated KV once.
    devices: int  # How many accelerators the engine uses, which is 0 for a CPU engine.
    is_unified: bool = False  # The devices have no memory of their own, and use the host's.


@dataclass(frozen=True)
class Tiers:
    """A server's configuration, with every default filled in.

    A field without a comment is the setting of the same name; see docs/settings.md.
    """

    cpu_size: int
    disk_path: tuple[str, ...]  # This is empty when the disk tier is off.
    disk_size: int
    remote_url: str = field(default="", repr=False)  # The URL may hold a password.
    max_age: float = 0.0
    pin_size: int = 0
    max_pin_time: float = 0.0
    # Benchmarks set this to override how many reads, and how many writes, a tier runs at a time.
    threads: int = 0
    key_file: str = ""
    tenant_share: float = 0.0
    disk_writes_per_day: int = 0
    compression: str = "auto"
    drives: int = 1  # How many drives lie under `disk_path`.
    # The default folder, if this store may borrow chunks there; see core/disk/client_folders.py.
    borrows_in: str = ""
    # Folders outside the disk tier that record invalidated chunks; see features/invalidation.py.
    invalidation_folders: tuple[str, ...] = ()
    peer_directory: str = field(default="", repr=False)  # The URL may hold a password.
    peer_address: str = ""

    def __str__(self) -> str:
        disk = "off"
        if self.disk_path:
            disk = f"{format_size(self.disk_size)} in {', '.join(self.disk_path)}"
        text = f"memory {format_size(self.cpu_size)}, disk {disk}"
        if self.peer_directory:
            text += f", peers {backends.public(self.peer_directory)} at {self.peer_address}"
        if self.remote_url:
            text += f", remote {backends.public(self.remote_url)}"
        if self.compression == "on":
            text += ", compressed"
        if self.key_file:
            text += ", encrypted"
        return printable(text)


def size_tiers(
    settings: Settings, device_cache: DeviceCache | None = None, for_client: bool = False
) -> Tiers:
    """Check the settings against this host, fill in the defaults, and create the disk's folders.

    An engine passes its `device_cache`. A `Client` passes `for_client`, which gives it a subfolder
    of its own in the default folder. Raises SettingError for a setting that cannot work here.
    """
    if settings.remote_url:
        _check_remote(settings)
    if settings.peer_directory or settings.peer_address:
        peer_settings.check(settings)
    cpu_size = _size_pool(settings, device_cache)
    if settings.key_file:
        check_in_subprocess(settings.key_file)
    home = _find_home()
    folders, quota, drives = _size_disk(settings, home, for_client)
    is_in_home = isinstance(home, Path) and any(Path(each).is_relative_to(home) for each in folders)
    has_lower_tier = bool(folders or settings.remote_url or settings.peer_directory)
    return Tiers(
        cpu_size=cpu_size,
        disk_path=folders,
        disk_size=quota,
        remote_url=settings.remote_url,
        peer_directory=settings.peer_directory,
        peer_address=settings.peer_address,
        max_age=settings.max_age,
        pin_size=settings.pin_size,
        max_pin_time=settings.max_pin_time,
        key_file=settings.key_file,
        tenant_share=settings.tenant_share,
        disk_writes_per_day=settings.disk_writes_per_day,
        compression=settings.compression,
        drives=drives,
        borrows_in=str(home) if for_client and is_in_home else "",
        invalidation_folders=_invalidation_folders(settings, home) if has_lower_tier else (),
    )


def check_shared(settings: Settings) -> None:
    """Refuse the settings that a client of `ucm serve` cannot apply.

    Ignoring them would keep data for longer than the user meant, or keep it unencrypted.
    """
    for name in ("max_age", "key_file"):
        if getattr(settings, name):
            raise SettingError(f"UCM setting {name}: with `server`, give it to `ucm serve`")


def _check_remote(settings: Settings) -> None:
    try:
        backends.find_tier(settings.remote_url)
    except ValueError as error:
        raise SettingError(f"UCM setting remote_url: {error}") from None
    if settings.max_age:
        log.warning(
            "UCM reads nothing past max_age from a remote tier, but only that tier deletes it"
        )


def _size_pool(settings: Settings, device_cache: DeviceCache | None) -> int:
    """Return `cpu_size` or its default, after checking it against the host and `pin_size`."""
    allowed = host.memory_limit()
    cpu_size = settings.cpu_size or _default_pool(allowed, device_cache)
    if cpu_size > allowed * MEMORY_FRACTION:
        raise SettingError(
            f"UCM setting cpu_size: {format_size(cpu_size)} is more than 90% of the "
            f"{format_size(allowed)} that this host or container allows"
        )
    if settings.pin_size > cpu_size * PIN_FRACTION:
        raise SettingError(
            f"UCM setting pin_size: {format_size(settings.pin_size)} is more than a fifth of "
            f"cpu_size, which is {format_size(cpu_size)}"
        )
    if device_cache and device_cache.is_unified:
        log.info(
            "The GPU uses the host's memory, so UCM's hits will come from storage, through %s. "
            "A longer hit needs kv_load_failure_policy to be recompute.",
            format_size(cpu_size),
        )
    elif device_cache and device_cache.devices and cpu_size < device_cache.size:
        log.warning(
            "UCM's memory tier, %s, is smaller than the %s of KV on the engine's devices, so it "
            "will hold little that they lack. Raise cpu_size.",
            format_size(cpu_size),
            format_size(device_cache.size),
        )
    return cpu_size


def _find_home() -> Path | OSError:
    """Return the default folder, or the error that says why there is none."""
    try:
        return runtime.spawn(cache_home).result(FOLDER_TIMEOUT)
    except FutureTimeout:
        return OSError(f"the default folder did not answer in {FOLDER_TIMEOUT:g} s")
    except OSError as error:
        return error


def find_invalidation_folders(settings: Settings) -> tuple[str, ...]:
    """Return where a store with these settings records invalidations, besides its disk tier."""
    return _invalidation_folders(settings, _find_home())


def _invalidation_folders(settings: Settings, home: Path | OSError) -> tuple[str, ...]:
    """Return places to record invalidated chunks, where the next store will probably look too.

    A private store uses two. The default folder outlasts a reboot, but it may lie on the same disk
    that refuses to delete the chunks, so the temporary folder is used as well.
    """
    if settings.server:
        return (f"{settings.server}.condemned",)
    temporary = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    folders = [f"{temporary}/ucm-{os.geteuid()}-condemned"]
    if isinstance(home, Path):
        folders.append(str(home / "condemned"))
    return tuple(folders)


def _default_pool(allowed: int, device_cache: DeviceCache | None) -> int:
    """Return the default `cpu_size`: a tenth of the `allowed` memory, or more for a large engine.

    An engine gets up to twice its devices' KV cache. Each accelerator may have an engine with a
    store of its own, so half of the host's memory, and half of the container's, is divided among
    the accelerators. An engine takes at most what falls to its own.

    With unified memory, the pool would only take from vLLM's own cache, so it stays small.
    """
    if device_cache and device_cache.is_unified:
        return int(allowed * UNIFIED_FRACTION) // MIB * MIB
    size = min(allowed // 10, MAX_BASE_POOL)
    if device_cache and device_cache.devices:
        devices = device_cache.devices
        in_host = max(host.installed_accelerators() or USUAL_ACCELERATORS, devices)
        in_container = max(host.visible_accelerators() or in_host, devices)
        per_device = min(host.physical_memory() // in_host, allowed // in_container)
        limit = devices * per_device // 2
        size = max(size, min(2 * device_cache.size, limit))
    return size // MIB * MIB


def _size_disk(
    settings: Settings, home: Path | OSError, for_client: bool
) -> tuple[tuple[str, ...], int, int]:
    """Return the disk tier's folders, its quota, and the number of its drives.

    A folder that cannot be used is an error if the user has asked for a disk tier. Otherwise the
    store goes without one.
    """
    if settings.disk_size == 0:
        return (), 0, 0

    def open_folders() -> tuple[tuple[str, ...], int, int]:
        folders = settings.disk_path or (_default_folder(settings, home, for_client),)
        return folders, _open_folders(folders, bool(settings.key_file)), count_drives(folders)

    try:
        folders, quota, drives = runtime.spawn(open_folders).result(FOLDER_TIMEOUT)
    except (OSError, FutureTimeout) as error:
        named = ", ".join(settings.disk_path or ["the default folder"])
        cause = printable(str(error) or f"{named} did not answer in {FOLDER_TIMEOUT:g} s")
        if settings.disk_path or settings.disk_size:
            raise SettingError(f"UCM setting disk_path: {cause}") from None
        log.warning("UCM has no disk tier: %s. Set disk_path to turn it on.", cause)
        return (), 0, 0
    return folders, settings.disk_size or quota, drives


def _default_folder(settings: Settings, home: Path | OSError, for_client: bool) -> str:
    if isinstance(home, OSError):
        raise home
    if not for_client:
        return str(home)
    home.mkdir(0o700, parents=True, exist_ok=True)
    own = home / client_folders.name_for(settings.disk_size, settings.max_age)
    if not own.is_dir() and not os.access(home, os.W_OK):
        # The read-only default folder still gives hits, and this client can delete nothing in it.
        return str(home)
    own.parent.mkdir(0o700, exist_ok=True)
    return str(own)


def _open_folders(folders: tuple[str, ...], is_encrypted: bool) -> int:
    """Create the folders, warn about their problems, and return the default quota."""
    if len(set(map(os.path.realpath, folders))) < len(folders):
        raise OSError("two of the paths lead to one folder")
    quota_by_volume: dict[int, int] = {}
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
        quota_by_volume[os.stat(folder).st_dev] = _volume_quota(folder, is_encrypted)
    # Chunks are spread evenly over the folders, so the volume with the least room sets the limit.
    quota = min(quota_by_volume.values()) * len(quota_by_volume)
    return max(MIB, min(quota, MAX_DEFAULT_QUOTA))


def _volume_quota(folder: str, is_encrypted: bool) -> int:
    """Return a tenth of the folder's volume, but at most half of its free space."""
    usage = shutil.disk_usage(folder)
    tenth = usage.total // 10
    if tenth <= usage.free // 2:
        return tenth
    # UCM's own files count as free space. Otherwise each start would shrink the quota further.
    magic = chunk.ENCRYPTED_MAGIC if is_encrypted else chunk.MAGIC
    own = estimate_size(os.path.join(folder, chunk.FOLDERS[magic]))
    return min(tenth, (usage.free + own) // 2)
