"""Facts about this host and container: memory, accelerators, file systems and Python."""

import hashlib
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

# These are the PCI classes of 3D controllers, of other display controllers and of accelerators.
_ACCELERATOR_CLASSES = ("0x0302", "0x0380", "0x1200")
# A VGA device may be a graphics card, or just the display of a server's management chip. It counts
# as an accelerator only if NVIDIA or AMD has made it.
_VGA_CLASS = "0x0300"
_CARD_VENDORS = ("0x10de", "0x1002")
_DEVICE_FILES = ("nvidia[0-9]*", "davinci[0-9]*", "dri/renderD*")

# `python -m` would put the working folder first on the path, where any file can shadow a module.
# This code leaves it out, and ends the path with the folder that UCM itself came from.
_RUN_MODULE = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]; "
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def python_command(module: str) -> list[str]:
    """Return the command that runs one of UCM's modules, whatever the working folder holds."""
    return [sys.executable, "-c", _RUN_MODULE, str(Path(__file__).parents[2]), module]


def identity() -> str:
    """Return "HOSTNAME/DIGEST", where the digest covers the boot and this process's namespaces.

    Processes with the same identity reach the same stores by the same addresses, and see the same
    files.
    """
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt")]
    digest = hashlib.sha256(repr([boot, namespaces]).encode()).hexdigest()
    return f"{socket.gethostname()}/{digest}"


def physical_memory() -> int:
    """Return the size of the host's memory in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def memory_limit(root: Path = Path("/")) -> int:
    """Return how many bytes this process may use: the host's memory, or a lower cgroup limit.

    Here and below, tests pass a `root` folder with made-up /proc, /sys and /dev.
    """
    limits = [physical_memory()]
    groups = root / "proc/self/cgroup"
    lines = groups.read_text().splitlines() if groups.exists() else []
    for line in lines:
        _, controller, path = line.split(":", 2)
        if controller in ("", "memory"):  # The controller is empty with cgroups of version 2.
            name = "memory.limit_in_bytes" if controller else "memory.max"
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                file = root / "sys/fs/cgroup" / controller / folder / name
                with suppress(OSError, ValueError):  # The file is missing, or says "max".
                    limits.append(int(file.read_text()))
    return min(limits)


def installed_accelerators(root: Path = Path("/")) -> int:
    """Count the host's accelerators, in all containers. Returns 0 if the PCI bus is hidden."""
    count = 0
    for device in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            kind = (device / "class").read_text()[:6]
            vendor = (device / "vendor").read_text()[:6]
            if kind in _ACCELERATOR_CLASSES or (kind == _VGA_CLASS and vendor in _CARD_VENDORS):
                count += 1
    return count


def visible_accelerators(root: Path = Path("/")) -> int:
    """Count the accelerators that this container has been given."""
    return max(len(list((root / "dev").glob(pattern))) for pattern in _DEVICE_FILES)


def is_on_overlay(folder: str, root: Path = Path("/")) -> bool:
    """Return whether a folder is in a container's own layer, which is deleted with it."""
    device = os.stat(folder).st_dev
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    for line in (root / "proc/self/mountinfo").read_bytes().splitlines():
        mount, _, source = line.partition(b" - ")
        if mount.split()[2] == number:
            return source.split()[0] in (b"overlay", b"fuse.fuse-overlayfs")
    return False
