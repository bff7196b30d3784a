"""Loads and saves between a cache and the pool, which is host memory."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from ucm.kernels.host_memory import Registration
from ucm.kernels.layout import CacheSlice, Layout


class TransferFuture(Protocol):
    """The methods of `concurrent.futures.Future` that a transfer's result must have."""

    def done(self) -> bool: ...

    def exception(self, timeout: float | None = None) -> BaseException | None: ...

    def result(self, timeout: float | None = None) -> Any: ...


class Transfers(ABC):
    """The interface of every method of moving bytes between a cache and the pool.

    Each transfer takes the `slices` to move and the pool as a flat tensor of bytes. It runs after
    all that the calling thread has queued for the model so far. Its future gives the seconds that
    the bytes took, without the wait for the model, or 0 if they are not known.

    Once a call has raised or a future has failed, nothing is left that could still move a byte.
    """

    name: str  # The start-up log line shows this.

    @abstractmethod
    def save(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        """Start copying from the cache to the pool, while the model goes on."""

    @abstractmethod
    def load(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        """Start copying from the pool to the cache, while the model goes on."""

    @abstractmethod
    def load_for_model(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        """Start a load that ends before anything that this thread queues for the model from now on.

        The future tells when the pool's bytes are no longer needed.
        """

    def load_plainly(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        """Do what `load_for_model` does by the plainest means, after that has raised."""
        return self.load_for_model(slices, pool)

    @abstractmethod
    def measure_link(self, pool: torch.Tensor) -> float:
        """Return the bytes per second from the pool to the device. It blocks, and alters no KV."""

    def start(self, layouts: Sequence[Layout], registration: Registration) -> None:  # noqa: B027
        """Get ready for these layouts, and for a pool that is being registered.

        This blocks, and changes neither the cache nor the pool. It raises if bytes cannot be moved.
        """

    def forget_pool(self) -> None:  # noqa: B027
        """Keep no reference to the pool, so that it can be unmapped."""

    def forget_caches(self) -> None:  # noqa: B027
        """Keep no view of any cache, so that its memory can come free."""
