"""One launch of a kernel that reads or writes the registered pool itself, across the link."""

from functools import partial

from ucm.kernels import host_memory
from ucm.kernels.kernel import Kernel
from ucm.kernels.layout import OFFSET, Batch
from ucm.kernels.paths.path import Path, Queued, Transfer, drained_on_error
from ucm.kernels.streams import Streams

# Each keeps a tile in flight, and takes room on one SM from the model. On an H100, 32 slow the
# model hardly more than 4 do, and end a load two to three times sooner.
PROGRAMS = 32


class HostKernel(Path):
    def __init__(self, kernel: Kernel, streams: Streams, programs: int = PROGRAMS) -> None:
        super().__init__(streams)
        self.name = f"kernel on host memory, {programs} programs"
        self._kernel, self._programs = kernel, programs
        self._stream = streams.create()

    def queue(self, transfer: Transfer) -> Queued:
        layout, runs, pool, after, saving = transfer
        streams, stream = self.streams, self._stream
        # A kernel's bad address ends the CUDA context, and so the engine. Ask the driver first.
        span = int(runs[:, OFFSET].min()), int(layout.chunk_ends(runs).max())
        addresses = [pool.data_ptr() + start for start, _ in host_memory.pieces(*span)]
        if not all(streams.reaches(stream, address) for address in addresses):
            raise RuntimeError("kernels do not find the pool at the host's address")
        batches = [Batch(layout, runs, pool)]
        with drained_on_error(streams, stream):
            prepare = partial(self._kernel.prepare, batches, not saving, self._programs)
            (launch,) = streams.call(stream, prepare)
            streams.wait(stream, after)
            began = streams.record(stream)
            streams.launch(stream, launch)
            done = streams.record(stream)
        return Queued(done, partial(streams.seconds, began, done))
