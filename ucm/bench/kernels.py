"""`ucm bench kernels`: gather and scatter beside one big copy, torch's indexing and vLLM's own."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ucm.bench.results import BenchmarkError, Results, race, say
from ucm.connector.diagnostics.baseline_copy import block_copy
from ucm.kernels import host_memory
from ucm.kernels.device import transfers_for
from ucm.kernels.kernel import Kernel, NativeKernel, best_kernel
from ucm.kernels.layout import CacheSlice, Layout, Place

CHUNK_TOKENS = 256


class Case(NamedTuple):
    """The shape of one rank's KV cache."""

    title: str
    layers: int
    heads: int
    block_tokens: int
    row_bytes: int  # The bytes of one token in one head.
    heads_first: bool = True  # Whether a page is ordered by head and then by token.

    @property
    def chunk_bytes(self) -> int:
        return self.layers * self.heads * CHUNK_TOKENS * self.row_bytes

    def size(self, about: int) -> int:
        """The bytes of as many whole chunks as fit into `about` bytes, and of one at least."""
        return max(about // self.chunk_bytes, 1) * self.chunk_bytes


CASES = [
    *(Case(f"Pages of {size} KiB", 32, 1, 16, size * 64) for size in (4, 16, 64)),
    Case("Llama 3 8B, heads first", 32, 8, 16, 512),
    Case("Llama 3 8B, tokens first", 32, 8, 16, 512, heads_first=False),
    Case("Llama 3 70B at TP=8", 80, 1, 16, 512),
    Case("DeepSeek V3's MLA", 61, 1, 64, 1152),
]


class Workload:
    """A KV cache of random bytes on `device`, twice as large as `pool`.

    Its `runs` map a random half of the cache's blocks to the whole pool.
    """

    def __init__(self, case: Case, pool: torch.Tensor, device: torch.device) -> None:
        self.case = case
        self.pool = pool
        chunks = len(pool) // case.chunk_bytes
        blocks = chunks * CHUNK_TOKENS // case.block_tokens
        words = torch.empty(2 * len(pool) // 8, dtype=torch.int64, device=device).random_()
        self.cache = words.view(torch.uint8).view(case.layers, 2 * blocks, -1)
        if case.heads_first:
            shape = (case.heads, case.block_tokens)
            head_axis = 1
        else:
            shape = (case.block_tokens, case.heads)
            head_axis = 2
        pages = self.cache.view(case.layers, 2 * blocks, *shape, case.row_bytes)
        self.layout = Layout.dense(
            [layer.select(head_axis, head) for head in range(case.heads) for layer in pages]
        )
        self.blocks = np.random.default_rng(0).permutation(2 * blocks)[:blocks]
        self.runs = np.concatenate(
            [
                self.layout.by_block_table(table, Place(n * case.chunk_bytes, CHUNK_TOKENS))
                for n, table in enumerate(np.split(self.blocks, chunks))
            ]
        )
        self.slices = [CacheSlice(self.layout, self.runs)]


def upload(pool: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy the pool to `device`.

    The copy goes through plain memory, because the driver refuses to copy several host-registered
    pieces at once.
    """
    return pool.clone().to(device)


def run(batch_bytes: int, rounds: int) -> Results:
    """Race every way to move a batch of about `batch_bytes`, in each of the `CASES`."""
    gpu = torch.cuda.is_available()
    device = torch.device("cuda", 0) if gpu else torch.device("cpu")
    kernel = best_kernel(device)
    if not gpu:
        torch.set_num_threads(1)
        if isinstance(kernel, NativeKernel):
            kernel = NativeKernel(threads=1)
    where = torch.cuda.get_device_name() if gpu else "one CPU thread"
    results = Results(f"The {kernel.name} kernel on {where}")
    for case in CASES:
        say(case.title)
        with host_memory.scratch_pool(case.size(batch_bytes), device) as registration:
            _measure(results, case, kernel, registration, device, rounds)
    return results


def _measure(
    results: Results,
    case: Case,
    kernel: Kernel,
    registration: host_memory.Registration,
    device: torch.device,
    rounds: int,
) -> None:
    pool = registration.pool
    size = len(pool)
    workload = Workload(case, pool, device)
    cache = workload.cache
    layout = workload.layout
    blocks = len(workload.blocks)
    # On the CPU, the kernels work on the pool itself.
    buffer = pool if device.type == "cpu" else upload(pool, device)

    # A connector without kernels would index each layer like this, in the model's dtype.
    index = torch.from_numpy(workload.blocks).to(device)
    layers = cache.view(torch.bfloat16)
    staging = buffer.view(torch.bfloat16).view(case.layers, blocks, -1)

    def torch_gather() -> None:
        for layer, out in zip(layers, staging, strict=True):
            out.copy_(layer[index])

    def torch_scatter() -> None:
        for layer, source in zip(layers, staging, strict=True):
            layer[index] = source

    half = cache.view(-1)[:size]
    contestants: dict[str, Callable[[], object]] = {
        "one big copy": (
            partial(np.copyto, buffer.numpy(), half.numpy())  # This calls the C library's memcpy.
            if device.type == "cpu"
            else partial(buffer.copy_, half)
        ),
        "gather": partial(kernel.gather, layout, workload.runs, buffer),
        "scatter": partial(kernel.scatter, layout, workload.runs, buffer),
        "torch gather": torch_gather,
        "torch scatter": torch_scatter,
    }
    copy = block_copy()
    if copy:
        # vLLM's kernel copies within the cache, so it gets the other half of the blocks as targets.
        unused = np.setdiff1d(np.arange(2 * blocks), workload.blocks)
        pairs = list(zip(workload.blocks.tolist(), unused.tolist(), strict=True))
        contestants["vLLM's block copy"] = partial(copy, list(layers), 2 * blocks, pairs)
    round_trips = [("gather", "scatter")]
    if device.type != "cpu":
        if registration.registered < size:
            raise BenchmarkError("the pool could not be pinned")
        transfers = transfers_for(device)
        transfers.start([layout], registration)
        pinned = host_memory.pinned_near(size, device)
        contestants |= {
            "one DMA out": lambda: pinned.copy_(buffer, non_blocking=True),
            "one DMA in": lambda: buffer.copy_(pinned, non_blocking=True),
            "save": lambda: transfers.save(workload.slices, pool).result(),
            "load": lambda: transfers.load(workload.slices, pool).result(),
        }
        round_trips.append(("save", "load"))

    # Before any timing, check that the bytes which go out come back.
    expected = cache[:, index]
    for out, back in round_trips:
        contestants[out]()
        cache[:, index] = 0
        contestants[back]()
        if not torch.equal(cache[:, index], expected):
            raise BenchmarkError(f"{out} and {back} did not bring the bytes back")
    del expected
    synchronize = torch.get_device_module(device.type).synchronize
    finished = {name: partial(_then, work, synchronize) for name, work in contestants.items()}
    race(results.group(case.title, "GB/s"), finished, rounds, size)


def _then(first: Callable[[], object], second: Callable[[], object]) -> None:
    first()
    second()
