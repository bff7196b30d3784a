"""Loads and saves between a cache and the pool, which is host memory."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from ucm.kernels.host_memory import Registration
from ucm.kernels.layout import Layout, Share


class Job(Protocol):
    """Work that goes on by itself. These methods are those of a `concurrent.futures.Future`."""

    def done(self) -> bool: ...

    def exception(self, timeout: float | None = None) -> BaseException | None: ...

    def result(self, timeout: float | None = None) -> Any: ...


class Transfers(ABC):
    """A transfer follows all that the calling thread has queued for the model so far. Its job gives
    the seconds that the bytes took, without the wait for the model, or 0 if they are not known.

    Neither a call that raises nor a job that fails leaves anything that could still move a byte.
    """

    name: str  # For the line at start-up.

    @abstractmethod
    def save(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        """Runs beside the model."""

    @abstractmethod
    def load(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        """Runs beside the model."""

    @abstractmethod
    def load_for_model(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        """Ends before all that the calling thread queues for the model from now on. The job tells
        when the pool's bytes are no longer needed."""

    def load_plainly(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        """As `load_for_model`, by the plainest means, for when that has raised."""
        return self.load_for_model(shares, pool)

    @abstractmethod
    def measure_link(self, pool: torch.Tensor) -> float:
        """Bytes per second from the pool to the device. Blocks, and changes neither."""

    def start(self, layouts: Sequence[Layout], registration: Registration) -> None:  # noqa: B027
        """Get ready for these layouts and for a pool that is being registered. Blocks, and changes
        neither cache nor pool. Raises if bytes cannot be moved."""

    def forget_pool(self) -> None:  # noqa: B027
        """Keep no reference to the pool, so that it can be unmapped."""

    def forget_caches(self) -> None:  # noqa: B027
        """Keep no view of any cache, so that its memory can come free."""
