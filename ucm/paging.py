"""Shared memory in huge pages, where Linux grants them.

A disk transfers a huge page in one piece, and small pages 4 KiB at a time, so `O_DIRECT` can run
twice as fast with huge pages. The ones here need no reservation and no privilege. MADV_COLLAPSE,
from Linux 6.1 on, makes them whatever the system's setting for shared memory is.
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
# The bytes that one call of madvise covers. The process's own mmap and munmap wait during a call.
STEP = 8 << 20
# Linux may have to compact memory to make a huge page, which is slow. It gets a budget of time,
# which grows with each byte that it has put into huge pages. Once the budget is spent, the rest of
# the memory stays in small pages.
INITIAL_BUDGET_SECONDS = 5.0
SECONDS_PER_BYTE = 2.0 / (1 << 30)

_POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")

# These are Linux's constants, which not every build of Python has.
_MAP_FIXED = 0x10
_MADV_REMOVE = 9
_MADV_DONTDUMP = 16
_MADV_POPULATE_WRITE = 23
_MADV_COLLAPSE = 25
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_SEAL_SHRINK = 2
_F_SEAL_GROW = 4

# Unlike the mmap module, the C library's functions take an address and release the GIL.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def create_file(name: str, size: int) -> int:
    """Create a file in memory whose size nobody can change, and return its descriptor.

    The file has no path, so it is freed with its last user, however that process ends.
    """
    # Python lacks os.memfd_create where it was built for an old C library, as conda-forge's is.
    fd = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
    return int(fd)


def map_shared(fd: int) -> memoryview:
    """Map the whole file, aligned to a huge page. It is unmapped when its last view is gone.

    The mapping is left out of core dumps, because prompts can be recovered from their KV.
    """
    size = os.fstat(fd).st_size
    # Reserve one huge page more than the file needs, so that an aligned range lies inside.
    room = _map(0, size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    start = room + -room % HUGE_PAGE
    memory = (ctypes.c_ubyte * size).from_address(start)
    # Do not unmap at exit, when a thread may still be copying.
    weakref.finalize(memory, _libc.munmap, room, size + HUGE_PAGE).atexit = False
    _map(start, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd)
    _libc.madvise(start, size, _MADV_DONTDUMP)
    return memoryview(memory).cast("B")


def allocate(size: int) -> memoryview:
    """Return `size` bytes of shared memory like the pool's, already backed by pages."""
    with open(create_file("ucm-buffer", size), "rb") as file:
        memory = map_shared(file.fileno())
    populate(address_of(memory), size)
    return memory


def keep_process_out_of_dumps() -> None:
    """Leave all memory out of the core dumps of this process, and of those that it starts.

    This protects secrets in memory that Python or a library manages, which cannot be singled out.
    """
    with suppress(OSError):  # A kernel without core dumps has no such file.
        Path("/proc/self/coredump_filter").write_text("0")


def address_of(memory: memoryview) -> int:
    """The address of the first byte of a writable view."""
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class HugePageBudget:
    """The time that is left for making huge pages. All pieces of one pool use one budget."""

    def __init__(self) -> None:
        self.seconds = INITIAL_BUDGET_SECONDS if _allows_huge_pages() else 0.0


def populate(
    address: int, size: int, backwards: bool = False, budget: HugePageBudget | None = None
) -> None:
    """Back a range of memory with pages, without changing its content.

    The pages are huge while `budget` lasts. With `backwards`, the end of the range comes first.
    A kernel before 5.14 cannot do this, and faults the pages in when they are first used.
    """
    budget = budget or HugePageBudget()
    starts = range(address, address + size, STEP)
    for start in reversed(starts) if backwards else starts:
        length = min(STEP, address + size - start)
        if budget.seconds > 0:
            began = time.monotonic()
            if _collapse(start, length):
                budget.seconds += length * SECONDS_PER_BYTE
            budget.seconds -= time.monotonic() - began
        _libc.madvise(start, length, _MADV_POPULATE_WRITE)


def give_back(address: int, size: int) -> None:
    """Free the pages of shared memory, which then reads as zeros."""
    for start in range(address, address + size, STEP):
        _libc.madvise(start, min(STEP, address + size - start), _MADV_REMOVE)


def _collapse(start: int, length: int) -> bool:
    """Ask Linux to turn a range into huge pages, and return whether it has."""
    # A huge page needs one small page first, whose NUMA node it then takes.
    for page in range(start, start + length, HUGE_PAGE):
        _libc.madvise(page, 1, _MADV_POPULATE_WRITE)
    return not _libc.madvise(start, length, _MADV_COLLAPSE)


def _allows_huge_pages() -> bool:
    """Whether the operator allows huge pages. MADV_COLLAPSE itself would ignore `never`."""
    with suppress(OSError):
        return "[never]" not in _POLICY.read_text()
    return False


def _map(address: int, size: int, protection: int, flags: int, fd: int) -> int:
    start = _libc.mmap(address, size, protection, flags, fd, 0)
    if start == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(start)
