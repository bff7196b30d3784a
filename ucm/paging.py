"""Shared memory in huge pages, where Linux grants them.

A disk takes a huge page in one piece where it takes small ones 4 KiB at a time, so `O_DIRECT` can
run twice as fast. These need no reservation and no privilege: MADV_COLLAPSE, from Linux 6.1 on,
makes them whatever the system's setting for shared memory is.
"""

import ctypes
import fcntl
import mmap
import os
import time
import weakref
from contextlib import suppress
from pathlib import Path

HUGE_PAGE = 2 << 20
STEP = 8 << 20  # Bytes in one call, which holds off the process's own mmap and munmap.
# Linux may compact memory for a huge page, which is slow. Once that has taken this long, and this
# much more for each byte that it won, the rest stays in small pages.
PATIENCE_SECONDS = 5.0
SECONDS_PER_BYTE = 2.0 / (1 << 30)

_POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MAP_FIXED, _MADV_REMOVE, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 9, 23, 25
_MADV_DONTDUMP = 16
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4

# Unlike the mmap module, these take an address, and drop the interpreter lock.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def create_file(name: str, size: int) -> int:
    """The descriptor of a file in memory, whose size nobody can change. It has no path, so it
    goes with its last user, however that one ends."""
    # Python lacks os.memfd_create where it was built for an old C library, as conda-forge's is.
    if (fd := _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
    return int(fd)


def map_shared(fd: int) -> memoryview:
    """The whole file, at the start of a huge page. It is unmapped with its last view.

    It is left out of core dumps, because prompts can be recovered from their KV."""
    size = os.fstat(fd).st_size
    room = _map(0, size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    start = room + -room % HUGE_PAGE
    memory = (ctypes.c_ubyte * size).from_address(start)
    # Not at exit, when a thread may still be copying.
    weakref.finalize(memory, _libc.munmap, room, size + HUGE_PAGE).atexit = False
    _map(start, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd)
    _libc.madvise(start, size, _MADV_DONTDUMP)
    return memoryview(memory).cast("B")


def allocate(size: int) -> memoryview:
    """Memory of the pool's kind, backed already."""
    with open(create_file("ucm-buffer", size), "rb") as file:
        memory = map_shared(file.fileno())
    populate(address_of(memory), size)
    return memory


def keep_process_out_of_dumps() -> None:
    """A core dump of this process, or of one that it starts, will hold none of its memory. That is
    for secrets in memory that Python or a library manages, which cannot be left out singly."""
    with suppress(OSError):  # A kernel without core dumps has no such file.
        Path("/proc/self/coredump_filter").write_text("0")


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class Patience:
    """The seconds that are left for making huge pages. The pieces of one pool share them."""

    def __init__(self) -> None:
        self.seconds = PATIENCE_SECONDS if _allows_huge_pages() else 0.0


def populate(
    address: int, size: int, backwards: bool = False, patience: Patience | None = None
) -> None:
    """Back memory with pages, without changing it. A kernel before 5.14 faults them in on use."""
    patience = patience or Patience()
    starts = range(address, address + size, STEP)
    for start in reversed(starts) if backwards else starts:
        length = min(STEP, address + size - start)
        if patience.seconds > 0:
            began = time.monotonic()
            won = length if _collapse(start, length) else 0
            patience.seconds += won * SECONDS_PER_BYTE - (time.monotonic() - began)
        _libc.madvise(start, length, _MADV_POPULATE_WRITE)


def give_back(address: int, size: int) -> None:
    """Free the pages of shared memory, which then reads as zeros."""
    for start in range(address, address + size, STEP):
        _libc.madvise(start, min(STEP, address + size - start), _MADV_REMOVE)


def _collapse(start: int, length: int) -> bool:
    # A huge page needs one small page first, whose NUMA node it then takes.
    for page in range(start, start + length, HUGE_PAGE):
        _libc.madvise(page, 1, _MADV_POPULATE_WRITE)
    return not _libc.madvise(start, length, _MADV_COLLAPSE)


def _allows_huge_pages() -> bool:
    """Linux would grant them even where the operator has said `never`."""
    with suppress(OSError):
        return "[never]" not in _POLICY.read_text()
    return False


def _map(address: int, size: int, protection: int, flags: int, fd: int) -> int:
    if (start := _libc.mmap(address, size, protection, flags, fd, 0)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(start)
