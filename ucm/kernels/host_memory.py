"""Prepares a host buffer for DMA: faults it in near the device, then pins it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ucm import paging

# The driver holds a lock while it pins, so small pieces let the model run in between.
PIECE = 256 << 20

_CUDA_HOST_REGISTER_PORTABLE = 1


def pieces(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Cut a byte range at the borders of pinned pieces, which one DMA copy may not cross."""
    while start < stop:
        border = min(stop, (start // PIECE + 1) * PIECE)
        yield start, border
        start = border


def prefault(buffer: torch.Tensor, device: torch.device) -> None:
    """Back the buffer with memory, without changing it. Moves the calling thread to the device's
    NUMA node, where Linux then places the pages."""
    with suppress(OSError, AttributeError, ValueError):
        os.sched_setaffinity(0, _cpus_near(device))
    paging.populate(buffer.data_ptr(), len(buffer))


def register(buffer: torch.Tensor, device: torch.device) -> bool:
    """Whether all of the buffer is now pinned. Copies from pageable memory are right, but slow.

    CUDA hands a failure on to the thread's next launch, so call this on a thread of its own.
    """
    if device.type != "cuda":  # ROCm and MetaX call themselves cuda too.
        return False
    torch.cuda.set_device(device)
    try:
        host_register = torch.cuda.cudart().cudaHostRegister  # type: ignore[no-untyped-call]
    except AttributeError:
        return False
    for start, stop in pieces(0, len(buffer)):
        if int(
            host_register(buffer.data_ptr() + start, stop - start, _CUDA_HOST_REGISTER_PORTABLE)
        ):
            unregister(buffer[:start])
            return False
    return True


def unregister(buffer: torch.Tensor) -> None:
    for start, _ in pieces(0, len(buffer)):
        torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr() + start)  # type: ignore[no-untyped-call]


def _cpus_near(device: torch.device) -> set[int]:
    if device.type != "cuda":
        return os.sched_getaffinity(0)
    card: Any = torch.cuda.get_device_properties(device)
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    mask = int(Path("/sys/bus/pci/devices", address, "local_cpus").read_text().replace(",", ""), 16)
    return {cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1}
