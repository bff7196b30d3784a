"""Wraps the few things that UCM asks of a device through torch, for any vendor's device."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Stream = Any  # Each device type has classes of its own.
Event = Any
T = TypeVar("T")


class Streams:
    """Creates and uses the streams and events of one device. Any thread may call it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._api = torch.get_device_module(device.type)
        self._is_cuda = device.type == "cuda"  # ROCm and MetaX call themselves cuda too.

    def current(self) -> Stream:
        return self._api.current_stream(self.device)

    def create(self) -> Stream:
        # At a high priority, a short kernel need not wait for the end of one of the model's.
        return self._api.Stream(device=self.device, **({"priority": -1} if self._is_cuda else {}))

    def free_bytes(self) -> int:
        """Return the device memory that no process holds, or 0 if that is not known."""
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
        """Queue a copy. With pageable host memory, this may block until the copy has run."""
        self.call(stream, lambda: target.copy_(source, non_blocking=True))

    def record(self, stream: Stream) -> Event:
        """Return an event that follows all that is queued on `stream`."""
        # A thread that waits for an event spins on a core, unless the event is blocking.
        event = self._api.Event(**({"blocking": True} if self._is_cuda else {}))
        event.record(stream)
        return event

    def wait(self, stream: Stream, event: Event) -> None:
        """Make `stream` wait for the event. The calling thread goes on."""
        stream.wait_event(event)

    def synchronize(self, event: Event) -> None:
        """Make the calling thread wait for the event."""
        self._api.set_device(self.device)
        event.synchronize()
