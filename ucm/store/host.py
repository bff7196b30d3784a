"""This host and container: their memory, accelerators and file systems, and their Python."""

import hashlib
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

# PCI classes of 3D controllers, of other display controllers, and of processing accelerators.
_ACCELERATOR_CLASSES = ("0x0302", "0x0380", "0x1200")
_VGA_CLASS = "0x0300"  # A graphics card, or the display of a server's management chip.
_CARD_VENDORS = ("0x10de", "0x1002")  # NVIDIA and AMD.
_DEVICE_FILES = ("nvidia[0-9]*", "davinci[0-9]*", "dri/renderD*")

# `python -m` would put the working folder first on the path, where any file can shadow a module.
# This leaves it out, and ends the path with the folder that UCM itself came from.
_RUN_MODULE = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]; "
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def python_command(module: str) -> list[str]:
    """The command line that runs one of UCM's modules, whatever the working folder holds."""
    return [sys.executable, "-c", _RUN_MODULE, str(Path(__file__).parents[2]), module]


def identity() -> str:
    """The host's name, a slash, and more. Processes with the same one reach the same stores by the
    same addresses, and see the same files."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt")]
    return f"{socket.gethostname()}/{hashlib.sha256(repr([boot, spaces]).encode()).hexdigest()}"


def physical_memory() -> int:
    """In bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def memory_limit(root: Path = Path("/")) -> int:
    """The least of the host's memory and the limits of this process's cgroup and its parents."""
    limits = [physical_memory()]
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


def installed_accelerators(root: Path = Path("/")) -> int:
    """How many the host has, in whichever container. 0 if its PCI bus cannot be seen."""
    count = 0
    for device in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            kind, vendor = ((device / name).read_text()[:6] for name in ("class", "vendor"))
            count += kind in _ACCELERATOR_CLASSES or (
                kind == _VGA_CLASS and vendor in _CARD_VENDORS
            )
    return count


def visible_accelerators(root: Path = Path("/")) -> int:
    """How many this container has been given."""
    return max(len(list((root / "dev").glob(pattern))) for pattern in _DEVICE_FILES)


def is_on_overlay(folder: str, root: Path = Path("/")) -> bool:
    """Whether a folder lies in a container's own layer, which is deleted with the container."""
    device = os.stat(folder).st_dev
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    for line in (root / "proc/self/mountinfo").read_bytes().splitlines():
        mount, _, source = line.partition(b" - ")
        if mount.split()[2] == number:
            return source.split()[0] in (b"overlay", b"fuse.fuse-overlayfs")
    return False
