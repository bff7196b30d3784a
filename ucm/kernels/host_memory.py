"""Prepares the pool for DMA: faults it in near the device, and registers it with the driver."""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from ucm import paging, runtime

# One call registers this many bytes. The driver holds a lock meanwhile, so small pieces let the
# model run in between.
PIECE = 256 << 20
CLOSE_SECONDS = 1.0
NVIDIA_DRIVER = "libcuda.so.1"

_CAPTURE_MODE_RELAXED = 2
_PORTABLE_AND_MAPPED = 1 | 2  # With these flags, every context and its kernels can use the memory.


def pieces(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Split a range of the pool at the borders of its pieces, which one DMA copy may not cross."""
    while start < stop:
        border = min(stop, (start // PIECE + 1) * PIECE)
        yield start, border
        start = border


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None  # ROCm calls itself cuda too.


def has_unified_memory() -> bool:
    """Whether this host's GPU has no memory of its own, as in a DGX Spark or a Jetson.

    Asking starts CUDA in this process. So one that has not started it asks only on ARM, which all
    of NVIDIA's machines of this kind have.
    """
    may_ask = torch.cuda.is_initialized() or platform.machine() == "aarch64"  # type: ignore[no-untyped-call]
    if not (may_ask and torch.cuda.is_available()):
        return False
    return bool(torch.cuda.get_device_properties(0).is_integrated)


def allow_calls_during_captures(device: torch.device) -> None:
    """Let the calling thread register, allocate and wait during a CUDA graph capture.

    By default any such call aborts a capture on the model's thread. Captures happen this late on a
    rank that joins a running engine.
    """
    if is_nvidia(device):
        with suppress(OSError):  # Another vendor's build of torch may claim CUDA.
            mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
            ctypes.CDLL(NVIDIA_DRIVER).cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


class Registration:
    """Registers a pool piece by piece, from its start, while transfers go on.

    `first` and `rest` must each run on a thread that ends with them. They bind their thread to the
    device's NUMA node, and CUDA would report a refusal again at that thread's next launch. They
    return False if the driver refuses a piece. Copies beyond that point are correct, but slow.
    """

    def __init__(self, pool: torch.Tensor, device: torch.device) -> None:
        self.pool = pool
        self._device = device
        # This many bytes from the pool's start are registered. A piece counts only once the
        # driver's call has returned.
        self.registered = 0
        self._closed = False
        self._patience = paging.HugePageBudget()
        self._driver_lock = threading.Lock()

    def first(self) -> bool:
        """Register the first piece, after which hits can be served."""
        return self._register(0, min(PIECE, len(self.pool)))

    def rest(self) -> bool:
        """Register all other pieces."""
        return self._register(PIECE, len(self.pool))

    def close(self) -> None:
        """Unregister the pool. Call this once no transfer runs.

        If the driver takes too long, its thread goes on, and keeps the pool mapped until it ends.
        """
        self._closed = True
        if self._device.type == "cuda":
            wait([runtime.spawn(self._unregister)], CLOSE_SECONDS)

    def _register(self, start: int, stop: int) -> bool:
        accepted = True
        for begin, end in pieces(start, stop):
            if self._closed:
                break
            piece = self.pool[begin:end]
            prefault(piece, self._device, self._patience)
            if self._device.type == "cpu":
                continue
            with self._driver_lock:
                if not self._closed:
                    accepted = self.registered == begin and _host_register(piece, self._device)
                    if accepted:
                        self.registered = end
        return accepted

    def _unregister(self) -> None:
        with self._driver_lock:
            registered, self.registered = self.registered, 0
            for start, _ in pieces(0, registered):
                _cudart(self._device).cudaHostUnregister(self.pool.data_ptr() + start)


@contextmanager
def scratch_pool(size: int, device: torch.device) -> Iterator[Registration]:
    """Provide temporary memory like the pool: near the device, and registered if possible."""
    with open(paging.create_file("ucm-scratch", size), "rb") as file:
        pool = torch.frombuffer(paging.map_shared(file.fileno()), dtype=torch.uint8)
    with closing(Registration(pool, device)) as registration:
        runtime.spawn(lambda: registration.first() and registration.rest()).result()
        yield registration


def pinned_near(size: int, device: torch.device) -> torch.Tensor:
    """Allocate the driver's own pinned memory, in one piece, on the device's NUMA node.

    Benchmarks take the speed of one copy of it as the best that the link can do.
    """

    def allocate() -> torch.Tensor:
        _move_thread_near(device)
        return torch.empty(size, dtype=torch.uint8, pin_memory=device.type != "cpu")

    return runtime.spawn(allocate).result()


def prefault(buffer: torch.Tensor, device: torch.device, patience: paging.HugePageBudget) -> None:
    """Back the buffer with memory, without changing its contents.

    This moves the calling thread to the device's NUMA node, where Linux then places the pages.
    """
    _move_thread_near(device)
    paging.populate(buffer.data_ptr(), len(buffer), budget=patience)


def _move_thread_near(device: torch.device) -> None:
    with suppress(OSError, AttributeError, ValueError):
        os.sched_setaffinity(0, _cpus_near(device))


def _host_register(piece: torch.Tensor, device: torch.device) -> bool:
    if device.type != "cuda":  # ROCm and MetaX call themselves cuda too.
        return False
    register = getattr(_cudart(device), "cudaHostRegister", None)
    if register is None:
        return False
    return not int(register(piece.data_ptr(), len(piece), _PORTABLE_AND_MAPPED))


def _cudart(device: torch.device) -> Any:
    torch.cuda.set_device(device)  # A new thread starts on device 0.
    allow_calls_during_captures(device)
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]


def _cpus_near(device: torch.device) -> set[int]:
    if device.type != "cuda":
        return os.sched_getaffinity(0)
    card: Any = torch.cuda.get_device_properties(device)
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    mask = int(Path("/sys/bus/pci/devices", address, "local_cpus").read_text().replace(",", ""), 16)
    return {cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1}
