"""Chooses how to move a device's bytes: by the fastest method that passes a check at start-up."""

import logging
from collections.abc import Callable, Sequence

import torch

from ucm.kernels import host_memory, self_check
from ucm.kernels.cpu import CpuTransfers
from ucm.kernels.host_memory import Registration
from ucm.kernels.kernel import TorchKernel, TritonKernel, best_kernel, has_native_module
from ucm.kernels.layout import CacheSlice, Layout
from ucm.kernels.staging import StagedTransfers
from ucm.kernels.streams import Streams
from ucm.kernels.transfer import TransferFuture, Transfers

log = logging.getLogger("vllm.ucm")

MIB = 1 << 20
LEAST_SLOT_BYTES = 4 * MIB
MOST_SLOT_BYTES = 16 * MIB  # A DMA copy of this size runs at the link's full speed.

# A factory builds one method of moving bytes, given the size of a slot of staging memory.
TransfersFactory = Callable[[int], Transfers]


def slot_bytes_for(free_bytes: int) -> int:
    """Return the size of a staging slot, given the device's free memory.

    The native engine has 16 slots, which together may take a quarter of that memory. It allocates
    them outside torch, and vLLM's extensible KV cache leaves 512 MiB for such allocations.
    """
    affordable = free_bytes // 4 // 16 // MIB * MIB
    return min(max(affordable, LEAST_SLOT_BYTES), MOST_SLOT_BYTES)


def transfers_for(device: torch.device) -> Transfers:
    """Return the transfers for a KV cache on this device."""
    return CpuTransfers(best_kernel(device)) if device.type == "cpu" else device_transfers(device)


def device_transfers(device: torch.device) -> "DeviceTransfers":
    """Return the transfers for an accelerator, with every method that it may support."""
    kernel = best_kernel(device)
    streams = Streams(device)
    factories: dict[str, TransfersFactory] = {}
    if host_memory.is_nvidia(device) and has_native_module():
        from ucm.kernels.native import EngineOptions, NativeTransfers

        factories[NativeTransfers.name] = lambda slot_bytes: NativeTransfers(
            device.index, lambda: streams.current().cuda_stream, EngineOptions(slot_bytes)
        )
    if isinstance(kernel, TritonKernel):
        factories[kernel.name] = lambda slot_bytes: StagedTransfers(kernel, streams, slot_bytes)
    return DeviceTransfers(streams, factories)


class DeviceTransfers(Transfers):
    """Passes each transfer to the fastest method that has passed its self-check.

    `factories` has the methods by name, fastest first. The last resort, after all of them, is
    staging with torch's own indexing.
    """

    def __init__(self, streams: Streams, factories: dict[str, TransfersFactory]) -> None:
        self.name = next(iter(factories), TorchKernel.name)
        self.refused: dict[str, str] = {}  # This has the error of each method that has failed.
        self._streams = streams
        self._factories = dict(factories)
        self._plain = StagedTransfers(TorchKernel(), streams, LEAST_SLOT_BYTES)
        self._chosen: Transfers = self._plain
        self._has_warned = False

    def start(self, layouts: Sequence[Layout], registration: Registration) -> None:
        """Choose a method. Staging memory is allocated only now, after vLLM has taken its own."""
        device = self._streams.device
        host_memory.allow_calls_during_captures(device)
        # A sleeping engine has no layouts, but the method must be checked all the same.
        samples = layouts or [Layout.dense([torch.empty(1, 16, 512, dtype=torch.uint8)])]
        with host_memory.scratch_pool(self_check.POOL_BYTES, device) as scratch:
            self._choose(samples, scratch)
        self.name = self._chosen.name
        self._chosen.start(layouts, registration)

    def save(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        return self._or_plainly(self._chosen.save, self._plain.save, slices, pool)

    def load(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        return self._or_plainly(self._chosen.load, self._plain.load, slices, pool)

    def load_for_model(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        return self._chosen.load_for_model(slices, pool)

    def load_plainly(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        return self._plain.load_for_model(slices, pool)

    def measure_link(self, pool: torch.Tensor) -> float:
        return self._chosen.measure_link(pool)

    def forget_pool(self) -> None:
        self._chosen.forget_pool()

    def forget_caches(self) -> None:
        self._chosen.forget_caches()
        self._plain.forget_caches()

    def _choose(self, layouts: Sequence[Layout], scratch: Registration) -> None:
        for name, make in list(self._factories.items()):
            try:
                if self._chosen is self._plain:
                    self._chosen = make(slot_bytes_for(self._streams.free_bytes()))
                self._check(layouts, scratch)
                return
            except Exception as error:  # noqa: BLE001 - After any error, the next method is tried.
                log.warning("UCM falls back from a way to move bytes (%s): %r", name, error)
                self.refused[name] = repr(error)
                self._chosen = self._plain
                del self._factories[name]
        self._check(layouts, scratch)

    def _check(self, layouts: Sequence[Layout], scratch: Registration) -> None:
        self._chosen.start(layouts, scratch)
        for layout in layouts:
            self_check.check(self._chosen, self._streams, layout, scratch.pool)

    def _or_plainly(
        self,
        move: Callable[[Sequence[CacheSlice], torch.Tensor], TransferFuture],
        plain_move: Callable[[Sequence[CacheSlice], torch.Tensor], TransferFuture],
        slices: Sequence[CacheSlice],
        pool: torch.Tensor,
    ) -> TransferFuture:
        try:
            return move(slices, pool)
        except ValueError as error:  # The chunks are too large for the native engine's slots.
            if not self._has_warned:
                log.warning("UCM moves some chunks slowly; lower chunk_tokens: %s", error)
            self._has_warned = True
            return plain_move(slices, pool)
