"""Transfers on an NVIDIA GPU, through the engine in csrc/gpu/.

Each transfer is one native call. The engine's own threads then launch, copy and wait without the
interpreter lock, which a busy vLLM would let them have only every 5 ms.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import TimeoutError as FutureTimeout
from importlib import resources
from typing import NamedTuple

import torch

from ucm.kernels import _native, host_memory
from ucm.kernels.host_memory import Registration
from ucm.kernels.layout import CacheSlice, Layout
from ucm.kernels.transfer import TransferFuture, Transfers

TRIAL_COPIES = 8


class EngineOptions(NamedTuple):
    """The sizes of the native engine's resources."""

    slot_bytes: int  # The size of a staging slot. Saves and background loads have two slots each.
    model_slots: int = 12  # The number of slots for synchronous loads.
    # A background load's kernel has this many thread blocks. With 0, such loads are staged. On an
    # H100, 32 slow the model hardly more than 4 do, and end a load two to three times sooner.
    load_blocks: int = 32
    table_bytes: int = 1 << 20  # The room for the tables of planes and runs of one launch.
    driver_path: str = host_memory.NVIDIA_DRIVER


class NativeTransfers(Transfers):
    """Passes transfers to the native engine on the GPU with the index `device`.

    `model_stream` returns the handle of the calling thread's current stream.
    """

    name = "native CUDA"

    def __init__(
        self, device: int, model_stream: Callable[[], int], options: EngineOptions
    ) -> None:
        self._model_stream = model_stream
        self._slot_bytes = options.slot_bytes
        self._registration: Registration | None = None
        self._engine = _native.TransferEngine(
            ptx=resources.files("ucm.kernels").joinpath("move.ptx").read_text(),
            device=device,
            piece_bytes=host_memory.PIECE,
            **options._asdict(),
        )

    def start(self, layouts: Sequence[Layout], registration: Registration) -> None:
        self._registration = registration

    def forget_pool(self) -> None:
        self._registration = None

    def save(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        """Start a save. Like a load, it raises ValueError if a plane of a chunk exceeds a slot."""
        job = self._engine.save(*_arguments(slices, pool), self._model_stream())
        return NativeJob(job, slices, pool)

    def load(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        registration = self._registration
        is_registered = registration and registration.pool.data_ptr() == pool.data_ptr()
        registered = registration.registered if registration and is_registered else 0
        job = self._engine.load(*_arguments(slices, pool), registered, self._model_stream())
        return NativeJob(job, slices, pool)

    def load_for_model(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        job = self._engine.load_for_model(*_arguments(slices, pool), self._model_stream())
        return NativeJob(job, slices, pool)

    def measure_link(self, pool: torch.Tensor) -> float:
        size = min(self._slot_bytes, len(pool), host_memory.PIECE)
        jobs = [self._engine.time_link(pool.data_ptr(), size, TRIAL_COPIES) for _ in range(2)]
        # The faster of two trials counts, because the first one wakes the link.
        return size * TRIAL_COPIES / min([NativeJob(job, (), pool).result() for job in jobs])


class NativeJob:
    """Gives a job of the native engine the methods of a future."""

    def __init__(self, job: _native.Job, slices: Sequence[CacheSlice], pool: torch.Tensor) -> None:
        self._job = job
        # The engine knows only addresses, so this reference keeps the memory alive.
        self._memory = (slices, pool)

    def done(self) -> bool:
        return self._job.done()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        try:
            self.result(timeout)
        except (RuntimeError, ValueError, MemoryError) as error:
            return error
        return None

    def result(self, timeout: float | None = None) -> float:
        while not self._job.done():
            # Without a timeout, wait a second at a time, so that Python can handle signals.
            if not self._job.wait(1.0 if timeout is None else timeout) and timeout is not None:
                raise FutureTimeout
        return self._job.seconds()


def _arguments(
    slices: Sequence[CacheSlice], pool: torch.Tensor
) -> "tuple[list[_native.NativeSlice], int, int]":
    return [each.as_native() for each in slices], pool.data_ptr(), len(pool)
