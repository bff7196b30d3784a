"""The clock, threads and paging. The simulator replaces the first two, so call them as
`runtime.now()` and do not import them by name."""

import ctypes
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

now = time.monotonic
sleep = time.sleep

_MADV_POPULATE_WRITE = 23


def spawn(work: Callable[[], T]) -> Future[T]:
    """Run `work` on a thread of its own, which may hang without holding up the process's exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001 - The future's reader handles it.
            future.set_exception(error)

    threading.Thread(target=run, name="ucm", daemon=True).start()
    return future


def lane(name: str) -> Executor:
    """One thread that runs its jobs in order."""
    return ThreadPoolExecutor(1, f"ucm-{name}")


def unbind() -> None:
    """Let this thread run on any core. vLLM's CPU engine binds the one that started it to one."""
    with suppress(OSError):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))


def trim() -> None:
    """Give freed memory back to the system, where the C library can."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def populate(address: int, size: int) -> None:
    """Back memory with pages, without changing it. A kernel before 5.14 faults them in on use."""
    madvise = ctypes.CDLL(None).madvise  # Unlike mmap.madvise, this drops the interpreter lock.
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    step = 8 << 20  # The call holds off the process's own mmap and munmap.
    for start in range(0, size, step):
        madvise(address + start, min(step, size - start), _MADV_POPULATE_WRITE)
