"""The few things that a transfer asks of a device's runtime."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ucm.kernels import cuda_driver
from ucm.kernels.layout import Table

Stream = Any  # Each device type has classes of its own.
Event = Any
T = TypeVar("T")


class Streams:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._api = torch.get_device_module(device.type)
        self._is_cuda = device.type == "cuda"  # ROCm and MetaX call themselves cuda too.
        # Whether `copy_batch` and `reaches` are worth a try.
        self.is_nvidia = self._is_cuda and torch.version.cuda is not None

    def current(self) -> Stream:
        return self._api.current_stream(self.device)

    def create(self) -> Stream:
        # At a high priority, a short kernel need not wait for the end of one of the model's.
        return self._api.Stream(device=self.device, **({"priority": -1} if self._is_cuda else {}))

    def free_bytes(self) -> int:
        """Device memory that no process holds. 0 where that is not known."""
        return int(self._api.mem_get_info(self.device)[0]) if self._is_cuda else 0

    def allocate(self, stream: Stream, size: int) -> torch.Tensor:
        # On the model's stream, torch could hand out memory that queued kernels still use.
        return self.call(stream, lambda: torch.empty(size, dtype=torch.uint8, device=self.device))

    def call(self, stream: Stream, work: Callable[[], T]) -> T:
        """Call `work` now, with `stream` as the current stream."""
        self._api.set_device(self.device)  # A new thread starts on device 0.
        # vLLM may have made the cache in inference mode, and only that mode may write to it then.
        with self._api.stream(stream), torch.inference_mode():
            return work()

    def launch(self, stream: Stream, kernel: Callable[[], object]) -> None:
        self.call(stream, kernel)

    def copy(self, stream: Stream, target: torch.Tensor, source: torch.Tensor) -> None:
        """Host memory may be pageable, in which case this may block until the copy has run."""
        self.call(stream, lambda: target.copy_(source, non_blocking=True))

    def copy_batch(self, stream: Stream, targets: Table, sources: Table, sizes: Table) -> None:
        """Many copies in one call, by address. Host memory must be registered."""
        handle = stream.cuda_stream
        self.call(stream, lambda: cuda_driver.copy_batch(targets, sources, sizes, handle))

    def reaches(self, stream: Stream, host_address: int) -> bool:
        """Whether a kernel finds this byte of registered memory at the host's own address."""
        self._api.set_device(self.device)
        stream.query()  # The driver needs a context on this thread, and a runtime call binds one.
        return cuda_driver.device_address(host_address) == host_address

    def record(self, stream: Stream) -> Event:
        # Unless it is blocking, a thread that waits for an event spins on a core.
        event = self._api.Event(enable_timing=True, **({"blocking": True} if self._is_cuda else {}))
        event.record(stream)
        return event

    def wait(self, stream: Stream, event: Event) -> None:
        """Hold back `stream`, and not the calling thread."""
        stream.wait_event(event)

    def synchronize(self, event: Event) -> None:
        self._api.set_device(self.device)
        event.synchronize()

    def seconds(self, earlier: Event, later: Event) -> float:
        """The device must have passed both."""
        return float(earlier.elapsed_time(later)) / 1000
