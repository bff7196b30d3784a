"""The clock and threads, which the simulator replaces.

Call these functions through the module, as in `runtime.now()`. One that is imported by its name
would escape the simulator.
"""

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


def executor(name: str) -> Executor:
    """Return an executor with one thread, which therefore runs its jobs in order."""
    return ThreadPoolExecutor(1, f"ucm-{name}")


def unbind() -> None:
    """Let this thread run on any core.

    vLLM's CPU engine binds its own thread to one core, and what that thread starts inherits this.
    """
    with suppress(OSError):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))


def finished(result: T) -> Future[T]:
    """Return a future that already has `result`, for work that needed no thread."""
    future: Future[T] = Future()
    future.set_result(result)
    return future
