"""The device under test, or the CPU in its place for a rehearsal."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from ucm.bench.kernels import CASES, Case
from ucm.kernels import host_memory
from ucm.kernels.device import MIB, MOST_SLOT_BYTES, DeviceTransfers, device_transfers
from ucm.kernels.kernel import best_kernel, has_native_module
from ucm.kernels.staging import StagedTransfers
from ucm.kernels.streams import Event, Stream, Streams
from ucm.kernels.transfer import Transfers

T = TypeVar("T")


class RehearsalStreams(Streams):
    """Stands in for a card's streams: the CPU does each operation at once."""

    def current(self) -> None:
        return None

    def create(self) -> None:
        return None

    def call(self, stream: Stream, work: Callable[[], T]) -> T:
        return work()

    def record(self, stream: Stream) -> bool:
        return True

    def wait(self, stream: Stream, event: Event) -> None:
        pass

    def synchronize(self, event: Event) -> None:
        pass


@dataclass
class Rig:
    """The device to check, and the sizes at which to check it."""

    streams: Streams
    cases: list[Case]
    transfer_bytes: int
    registration_bytes: int
    processes: int  # This many register one pool at once, as an engine's ranks do.
    rounds: int
    matrix_rows: int

    @classmethod
    def card(cls, quick: bool) -> "Rig":
        """Return the rig for the first CUDA device. `quick` makes it smaller and shorter."""
        return cls(
            Streams(torch.device("cuda", 0)),
            CASES[3:],
            transfer_bytes=512 << 20 if quick else 1 << 30,
            registration_bytes=2 << 30 if quick else 8 << 30,
            processes=4,
            rounds=3 if quick else 7,
            matrix_rows=4096,
        )

    @classmethod
    def rehearsal(cls) -> "Rig":
        """Return a rig with tiny sizes, on a card if there is one, even the tests' fake card."""
        streams: Streams = RehearsalStreams(torch.device("cpu"))
        if torch.cuda.is_available():
            streams = Streams(torch.device("cuda", 0))
        cases = [case._replace(layers=1) for case in CASES[4::2]]
        return cls(
            streams,
            cases,
            transfer_bytes=2 << 20,
            registration_bytes=8 << 20,
            processes=2,
            rounds=1,
            matrix_rows=32,
        )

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
        """Return an event that follows all that is queued on the model's stream."""
        return self.streams.record(self.streams.current())

    def default(self) -> DeviceTransfers:
        """Return the transfers that an engine would use on this device."""
        return device_transfers(self.device) if self.is_card else DeviceTransfers(self.streams, {})

    def candidates(self) -> dict[str, Transfers]:
        """Return other methods and settings to time against the default, by name."""
        staged = StagedTransfers(best_kernel(self.device), self.streams, MOST_SLOT_BYTES)
        found: dict[str, Transfers] = {f"Python, with the {staged.name} kernel": staged}
        if not (host_memory.is_nvidia(self.device) and has_native_module()):
            return found
        from ucm.kernels.native import EngineOptions, NativeTransfers

        options = {
            f"native, loads of {blocks} thread blocks": EngineOptions(16 * MIB, 2, blocks)
            for blocks in (4, 8, 16, 64)
        }
        options |= {
            f"native, staged in {size} MiB": EngineOptions(size * MIB, 2, load_blocks=0)
            for size in (1, 4, 16)
        }
        for name, each in options.items():
            found[name] = NativeTransfers(0, lambda: self.streams.current().cuda_stream, each)
        return found
