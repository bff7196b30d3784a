"""The few things that a transfer asks of a device's runtime."""

from collections.abc import Callable
from typing import Any

import torch

Stream = Any  # Each device type has classes of its own.
Event = Any


class Streams:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._api = torch.get_device_module(device.type)
        # Without this, a thread that waits for an event spins on a core.
        self._event_options = {"blocking": True} if device.type == "cuda" else {}

    def current(self) -> Stream:
        return self._api.current_stream(self._device)

    def create(self) -> Stream:
        return self._api.Stream(device=self._device)

    def allocate(self, stream: Stream, size: int) -> torch.Tensor:
        # On the model's stream, torch could hand out memory that queued kernels still use.
        self._api.set_device(self._device)
        with self._api.stream(stream):
            return torch.empty(size, dtype=torch.uint8, device=self._device)

    def run(self, stream: Stream, work: Callable[[], object]) -> None:
        """Queue on `stream` whatever `work` launches."""
        self._api.set_device(self._device)  # A new thread starts on device 0.
        with self._api.stream(stream):
            work()

    def record(self, stream: Stream) -> Event:
        event = self._api.Event(**self._event_options)
        event.record(stream)
        return event

    def wait(self, stream: Stream, event: Event) -> None:
        """Hold back `stream`, and not the calling thread."""
        stream.wait_event(event)

    def synchronize(self, stream: Stream) -> None:
        self.record(stream).synchronize()
