"""The device under test, or the CPU in its place for a rehearsal."""

import ctypes
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from benchmarks.gpu_check.block_dma import BlockDma, has_adjacent_rows
from ucm.bench.kernels import CASES, Case, Workload
from ucm.kernels.device import BACKGROUND_SLOT_BYTES, MODEL_SLOT_BYTES
from ucm.kernels.kernel import Kernel, best_kernel
from ucm.kernels.layout import Table
from ucm.kernels.paths.host_kernel import HostKernel
from ucm.kernels.paths.path import Path
from ucm.kernels.paths.staged import Staged
from ucm.kernels.streams import Event, Stream, Streams

T = TypeVar("T")


class RehearsalStreams(Streams):
    """Stands in for a card's streams: the CPU does each operation at once."""

    def current(self) -> None:
        return None

    def create(self) -> None:
        return None

    def call(self, stream: Stream, work: Callable[[], T]) -> T:
        return work()

    def copy_batch(self, stream: Stream, targets: Table, sources: Table, sizes: Table) -> None:
        for copy in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
            ctypes.memmove(*copy)

    def reaches(self, stream: Stream, host_address: int) -> bool:
        return True

    def record(self, stream: Stream) -> float:
        return time.perf_counter()

    def wait(self, stream: Stream, event: Event) -> None:
        pass

    def synchronize(self, event: Event) -> None:
        pass

    def seconds(self, earlier: Event, later: Event) -> float:
        return float(later - earlier)


@dataclass
class Rig:
    streams: Streams
    kernel: Kernel
    cases: list[Case]
    transfer_bytes: int
    registration_bytes: int
    processes: int  # That register one pool at once, as an engine's ranks do.
    rounds: int
    matrix_rows: int

    @classmethod
    def card(cls, quick: bool) -> "Rig":
        device = torch.device("cuda", 0)
        sizes = (512 << 20, 2 << 30, 4, 3) if quick else (1 << 30, 8 << 30, 4, 7)
        return cls(Streams(device), best_kernel(device), CASES[3:], *sizes, 4096)

    @classmethod
    def rehearsal(cls) -> "Rig":
        device, cases = torch.device("cpu"), [case._replace(layers=1) for case in CASES[4::2]]
        return cls(RehearsalStreams(device), best_kernel(device), cases, 2 << 20, 8 << 20, 2, 1, 32)

    @property
    def device(self) -> torch.device:
        return self.streams.device

    @property
    def is_card(self) -> bool:
        return self.device.type != "cpu"

    def synchronize(self) -> None:
        """Wait for the model's stream."""
        self.streams.synchronize(self.mark())

    def mark(self) -> Event:
        return self.streams.record(self.streams.current())

    def paths(self, workload: Workload) -> dict[str, Path]:
        """Every candidate that could move this workload here."""
        kernel, streams = self.kernel, self.streams
        paths: list[Path] = [Staged(kernel, streams, BACKGROUND_SLOT_BYTES)]
        batched: list[Path] = []
        if streams.is_nvidia or not self.is_card:
            sizes = (BACKGROUND_SLOT_BYTES, MODEL_SLOT_BYTES)
            batched = [Staged(kernel, streams, size, batched=True) for size in sizes]
            paths += [HostKernel(kernel, streams, programs) for programs in (8, 16, 32, 64)]
            paths += [BlockDma(streams)] if has_adjacent_rows(workload.layout) else []
        return {p.name: p for p in paths} | {f"{p.name}, batched": p for p in batched}
