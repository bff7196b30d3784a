"""Chooses how a device's bytes are moved: by the fastest way that passes a check at start-up."""

import logging
from collections.abc import Callable, Sequence

import torch

from ucm.kernels import host_memory, self_check
from ucm.kernels.cpu import CpuTransfers
from ucm.kernels.host_memory import Registration
from ucm.kernels.kernel import TorchKernel, TritonKernel, best_kernel, has_native_module
from ucm.kernels.layout import Layout, Share
from ucm.kernels.staging import StagedTransfers
from ucm.kernels.streams import Streams
from ucm.kernels.transfer import Job, Transfers

log = logging.getLogger("vllm.ucm")

MIB = 1 << 20
LEAST_SLOT_BYTES = 4 * MIB
MOST_SLOT_BYTES = 16 * MIB  # Large enough that a DMA copy runs at the link's speed.

# Makes one way of moving bytes, given the size of a slot of staging memory.
Way = Callable[[int], Transfers]


def slot_bytes_for(free_bytes: int) -> int:
    """The native engine has 16 slots, which together take a quarter of the device's free memory. It
    allocates them outside torch, for which vLLM's extensible KV cache leaves 512 MiB."""
    share = free_bytes // 4 // 16 // MIB * MIB
    return min(max(share, LEAST_SLOT_BYTES), MOST_SLOT_BYTES)


def transfers_for(device: torch.device) -> Transfers:
    return CpuTransfers(best_kernel(device)) if device.type == "cpu" else device_transfers(device)


def device_transfers(device: torch.device) -> "DeviceTransfers":
    kernel = best_kernel(device)
    streams = Streams(device)
    ways: dict[str, Way] = {}
    if host_memory.is_nvidia(device) and has_native_module():
        from ucm.kernels.native import EngineOptions, NativeTransfers

        ways[NativeTransfers.name] = lambda slot_bytes: NativeTransfers(
            device.index, lambda: streams.current().cuda_stream, EngineOptions(slot_bytes)
        )
    if isinstance(kernel, TritonKernel):
        ways[kernel.name] = lambda slot_bytes: StagedTransfers(kernel, streams, slot_bytes)
    return DeviceTransfers(streams, ways)


class DeviceTransfers(Transfers):
    def __init__(self, streams: Streams, ways: dict[str, Way]) -> None:
        """`ways` are by name, fastest first. Staging with torch's own indexing comes after them."""
        self.name = next(iter(ways), TorchKernel.name)
        self.refused: dict[str, str] = {}  # Why each way has failed its check.
        self._streams = streams
        self._ways = dict(ways)
        self._plain = StagedTransfers(TorchKernel(), streams, LEAST_SLOT_BYTES)
        self._chosen: Transfers = self._plain
        self._has_warned = False

    def start(self, layouts: Sequence[Layout], registration: Registration) -> None:
        """Staging memory is taken now, when vLLM has taken what it needs."""
        device = self._streams.device
        host_memory.allow_calls_during_captures(device)
        # A sleeping engine has no layouts, and its way must be checked all the same.
        samples = layouts or [Layout.dense([torch.empty(1, 16, 512, dtype=torch.uint8)])]
        with host_memory.scratch_pool(self_check.POOL_BYTES, device) as scratch:
            self._choose(samples, scratch)
        self.name = self._chosen.name
        self._chosen.start(layouts, registration)

    def save(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        return self._or_plainly(self._chosen.save, self._plain.save, shares, pool)

    def load(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        return self._or_plainly(self._chosen.load, self._plain.load, shares, pool)

    def load_for_model(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        return self._chosen.load_for_model(shares, pool)

    def load_plainly(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        return self._plain.load_for_model(shares, pool)

    def measure_link(self, pool: torch.Tensor) -> float:
        return self._chosen.measure_link(pool)

    def forget_pool(self) -> None:
        self._chosen.forget_pool()

    def forget_caches(self) -> None:
        self._chosen.forget_caches()
        self._plain.forget_caches()

    def _choose(self, layouts: Sequence[Layout], scratch: Registration) -> None:
        for name, make in list(self._ways.items()):
            try:
                if self._chosen is self._plain:
                    self._chosen = make(slot_bytes_for(self._streams.free_bytes()))
                return self._check(layouts, scratch)
            except Exception as error:  # noqa: BLE001 - Whatever it is, a plainer way takes over.
                log.warning("UCM falls back from a way to move bytes (%s): %r", name, error)
                self.refused[name] = repr(error)
                self._chosen = self._plain
                del self._ways[name]
        self._check(layouts, scratch)

    def _check(self, layouts: Sequence[Layout], scratch: Registration) -> None:
        self._chosen.start(layouts, scratch)
        for layout in layouts:
            self_check.check(self._chosen, self._streams, layout, scratch.pool)

    def _or_plainly(
        self,
        move: Callable[[Sequence[Share], torch.Tensor], Job],
        plain_move: Callable[[Sequence[Share], torch.Tensor], Job],
        shares: Sequence[Share],
        pool: torch.Tensor,
    ) -> Job:
        try:
            return move(shares, pool)
        except ValueError as error:  # The chunks are too large for the native engine's slots.
            if not self._has_warned:
                log.warning("UCM moves some chunks slowly; lower chunk_tokens: %s", error)
            self._has_warned = True
            return plain_move(shares, pool)
