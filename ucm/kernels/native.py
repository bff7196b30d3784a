"""Transfers on an NVIDIA GPU, through the engine in csrc/gpu/.

Each is one call. The engine's own threads then launch, copy and wait without the interpreter lock,
which a busy engine would let them have only every 5 ms.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import TimeoutError as FutureTimeout
from importlib import resources
from typing import NamedTuple

import torch

from ucm.kernels import _native, host_memory
from ucm.kernels.host_memory import Registration
from ucm.kernels.layout import Layout, Share
from ucm.kernels.transfer import Job, Transfers

TRIAL_COPIES = 8


class EngineOptions(NamedTuple):
    slot_bytes: int  # Of staging memory. Saves and background loads have two slots each.
    model_slots: int = 12  # For synchronous loads.
    # The thread blocks of a background load's kernel, or 0 to stage such loads. On an H100, 32 slow
    # the model hardly more than 4 do, and end a load two to three times sooner.
    load_blocks: int = 32
    table_bytes: int = 1 << 20  # For the planes and runs of one launch.
    driver_path: str = host_memory.NVIDIA_DRIVER


class NativeTransfers(Transfers):
    name = "native CUDA"

    def __init__(
        self, device: int, model_stream: Callable[[], int], options: EngineOptions
    ) -> None:
        """`model_stream` gives the handle of the calling thread's current stream."""
        self._model_stream = model_stream
        self._slot_bytes = options.slot_bytes
        self._registration: Registration | None = None
        self._engine = _native.Engine(
            ptx=resources.files("ucm.kernels").joinpath("move.ptx").read_text(),
            device=device,
            piece_bytes=host_memory.PIECE,
            **options._asdict(),
        )

    def start(self, layouts: Sequence[Layout], registration: Registration) -> None:
        self._registration = registration

    def forget_pool(self) -> None:
        self._registration = None

    def save(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        """Raises ValueError if one plane of a chunk is larger than a slot, as the loads do."""
        job = self._engine.save(*_arguments(shares, pool), self._model_stream())
        return NativeJob(job, shares, pool)

    def load(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        registration = self._registration
        is_registered = registration and registration.pool.data_ptr() == pool.data_ptr()
        registered = registration.registered if registration and is_registered else 0
        job = self._engine.load(*_arguments(shares, pool), registered, self._model_stream())
        return NativeJob(job, shares, pool)

    def load_for_model(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        job = self._engine.load_for_model(*_arguments(shares, pool), self._model_stream())
        return NativeJob(job, shares, pool)

    def measure_link(self, pool: torch.Tensor) -> float:
        size = min(self._slot_bytes, len(pool), host_memory.PIECE)
        jobs = [self._engine.time_link(pool.data_ptr(), size, TRIAL_COPIES) for _ in range(2)]
        # The first trial wakes the link.
        return size * TRIAL_COPIES / min([NativeJob(job, (), pool).result() for job in jobs])


class NativeJob:
    def __init__(self, job: _native.Job, shares: Sequence[Share], pool: torch.Tensor) -> None:
        self._job = job
        self._memory = (shares, pool)  # The engine knows only its addresses.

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
            # Without a timeout it waits in pieces, so that Python can handle signals.
            if not self._job.wait(1.0 if timeout is None else timeout) and timeout is not None:
                raise FutureTimeout
        return self._job.seconds()


def _arguments(
    shares: Sequence[Share], pool: torch.Tensor
) -> "tuple[list[_native.Share], int, int]":
    return [share.as_native() for share in shares], pool.data_ptr(), len(pool)
