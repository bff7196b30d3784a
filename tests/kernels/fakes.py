"""Stand-ins for what torch offers of a GPU. tests/fake_gpu has the native engine's fake driver."""

from collections import Counter, deque

import torch

CUDA = torch.device("cuda", 0)


class FakeCudart:
    """Stands in for CUDA's host registration. It refuses once `limit` pieces are registered."""

    def __init__(self, monkeypatch, limit=None, driver=None):
        """It tells the native engine's fake `driver` what is registered."""
        self.ranges, self.limit, self._driver = {}, limit, driver
        self.while_registering = lambda: None
        monkeypatch.setattr(torch.cuda, "cudart", lambda: self)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: None)

    def cudaHostRegister(self, address, size, flags):
        if len(self.ranges) == self.limit:
            return 2
        self.while_registering()
        self.ranges[address] = size
        if self._driver:
            self._driver.register(address, size)
        return 0

    def cudaHostUnregister(self, address):
        del self.ranges[address]
        if self._driver:
            self._driver.unregister(address)

    def holds(self, address, size):
        return any(a <= address and address + size <= a + n for a, n in self.ranges.items())

    def touches(self, address, size):
        return any(a < address + size and address < a + n for a, n in self.ranges.items())


class FakeStream(deque):
    clock = 0.0  # When a device would end all that is queued here. Each operation takes a second.


class FakeStreams:
    """Stands in for CUDA's streams. Nothing runs until a wait forces it: each operation runs as
    late as CUDA would allow.

    A missing wait can also show as one stream running ahead of the others, so the stream numbered
    `eager` runs everything at once; the model's has the number 0. The wait numbered `skip` is left
    out, and the call numbered `fail` raises. With a `cudart`, copies are checked against it.
    """

    device = CUDA

    def __init__(self, skip=None, eager=None, fail=None, cudart=None, free=0):
        self.model = FakeStream()
        self.all = [self.model]
        self.counts = Counter()
        self.skip, self.eager, self.fail = skip, eager, fail
        self._cudart, self._free = cudart, free

    def current(self):
        return self.model

    def create(self):
        self.all.append(FakeStream())
        return self.all[-1]

    def free_bytes(self):
        return self._free

    def allocate(self, stream, size):
        self.counts["bytes"] += size
        memory = torch.empty(size, dtype=torch.uint8)
        memory[:4096] = 0xEE
        return memory

    def call(self, stream, work):
        return work()

    def launch(self, stream, kernel):
        self._queue("launches", stream, kernel)

    def copy(self, stream, target, source):
        for side in (target, source) if self._cudart else ():
            where = side.data_ptr(), side.nbytes
            assert self._cudart.holds(*where) or not self._cudart.touches(*where)
        self._queue("copies", stream, lambda: target.copy_(source))

    def record(self, stream):
        reached = []
        stream.append(lambda: reached.append(True))
        return stream, reached, stream.clock

    def wait(self, stream, event):
        self._count_call()
        stream.clock = max(stream.clock, event[2])
        if self._keeps_wait():
            stream.append(lambda: self._force(event))

    def synchronize(self, event):
        self.counts["host waits"] += 1
        if self._keeps_wait():
            self._force(event)

    def flush(self, stream):
        self._force(self.record(stream))

    def _queue(self, kind, stream, work):
        self._count_call()
        self.counts[kind] += 1
        stream.clock += 1
        stream.append(work)
        if self.eager is not None and self.eager < len(self.all) and stream is self.all[self.eager]:
            self.flush(stream)

    def _count_call(self):
        self.counts["calls"] += 1
        if self.counts["calls"] == self.fail:
            raise RuntimeError("the device refused")

    def _keeps_wait(self):
        self.counts["waits"] += 1
        return self.counts["waits"] != self.skip

    def _force(self, event):
        stream, reached, _ = event
        while not reached:
            stream.popleft()()
