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
from ucm.kernels.layout import Layout, Place, Share

CHUNK_TOKENS = 256


class Case(NamedTuple):
    """One rank's cache."""

    title: str
    layers: int
    heads: int
    block_tokens: int
    row_bytes: int  # Of one token in one head.
    heads_first: bool = True  # Within a page.

    @property
    def chunk_bytes(self) -> int:
        return self.layers * self.heads * CHUNK_TOKENS * self.row_bytes

    def size(self, about: int) -> int:
        """The bytes of as many whole chunks as fit, and of one at least."""
        return max(about // self.chunk_bytes, 1) * self.chunk_bytes


CASES = [
    *(Case(f"Pages of {size} KiB", 32, 1, 16, size * 64) for size in (4, 16, 64)),
    Case("Llama 3 8B, heads first", 32, 8, 16, 512),
    Case("Llama 3 8B, tokens first", 32, 8, 16, 512, heads_first=False),
    Case("Llama 3 70B at TP=8", 80, 1, 16, 512),
    Case("DeepSeek V3's MLA", 61, 1, 64, 1152),
]


class Workload:
    """A cache of random bytes, and runs between a random half of its blocks and all of a pool."""

    def __init__(self, case: Case, pool: torch.Tensor, device: torch.device) -> None:
        self.case, self.pool = case, pool
        chunks = len(pool) // case.chunk_bytes
        blocks = chunks * CHUNK_TOKENS // case.block_tokens
        words = torch.empty(2 * len(pool) // 8, dtype=torch.int64, device=device).random_()
        self.cache = words.view(torch.uint8).view(case.layers, 2 * blocks, -1)
        shape = [case.heads, case.block_tokens][:: 1 if case.heads_first else -1]
        pages = self.cache.view(case.layers, 2 * blocks, *shape, case.row_bytes)
        axis = 1 if case.heads_first else 2
        self.layout = Layout.dense(
            [layer.select(axis, head) for head in range(case.heads) for layer in pages]
        )
        self.blocks = np.random.default_rng(0).permutation(2 * blocks)[:blocks]
        self.runs = np.concatenate(
            [
                self.layout.by_block_table(part, Place(n * case.chunk_bytes, CHUNK_TOKENS))
                for n, part in enumerate(np.split(self.blocks, chunks))
            ]
        )
        self.shares = [Share(self.layout, self.runs)]


def upload(pool: torch.Tensor, device: torch.device) -> torch.Tensor:
    """By way of plain memory: the driver refuses one copy of several registered pieces."""
    return pool.clone().to(device)


def run(batch_bytes: int, rounds: int) -> Results:
    gpu = torch.cuda.is_available()
    device = torch.device("cuda", 0) if gpu else torch.device("cpu")
    kernel = best_kernel(device)
    if not gpu:
        torch.set_num_threads(1)
        kernel = NativeKernel(threads=1) if isinstance(kernel, NativeKernel) else kernel
    where = torch.cuda.get_device_name() if gpu else "one CPU thread"
    results = Results(f"The {kernel.name} kernel on {where}")
    for case in CASES:
        say(case.title)
        with host_memory.scratch_pool(case.size(batch_bytes), device) as registration:
            _measure(
                results, Workload(case, registration.pool, device), kernel, registration, rounds
            )
    return results


def _measure(
    results: Results,
    workload: Workload,
    kernel: Kernel,
    registration: host_memory.Registration,
    rounds: int,
) -> None:
    case, cache, pool = workload.case, workload.cache, workload.pool
    layout, runs, table = workload.layout, workload.runs, workload.blocks
    device, size, blocks = cache.device, len(pool), len(table)
    # On the CPU, the kernels work on the pool itself.
    buffer = pool if device.type == "cpu" else upload(pool, device)

    # What a connector without kernels does: index each layer, in the model's dtype.
    index, layers = torch.from_numpy(table).to(device), cache.view(torch.bfloat16)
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
            partial(np.copyto, buffer.numpy(), half.numpy())  # The C library's memcpy.
            if device.type == "cpu"
            else partial(buffer.copy_, half)
        ),
        "gather": partial(kernel.gather, layout, runs, buffer),
        "scatter": partial(kernel.scatter, layout, runs, buffer),
        "torch gather": torch_gather,
        "torch scatter": torch_scatter,
    }
    if copy := block_copy():  # Within the cache.
        pairs = list(
            zip(table.tolist(), np.setdiff1d(np.arange(2 * blocks), table).tolist(), strict=True)
        )
        contestants["vLLM's block copy"] = partial(copy, list(layers), 2 * blocks, pairs)
    trips = [("gather", "scatter")]
    if device.type != "cpu":
        if registration.registered < size:
            raise BenchmarkError("the pool could not be pinned")
        transfers = transfers_for(device)
        transfers.start([layout], registration)
        pinned = host_memory.pinned_near(size, device)
        contestants |= {
            "one DMA out": lambda: pinned.copy_(buffer, non_blocking=True),
            "one DMA in": lambda: buffer.copy_(pinned, non_blocking=True),
            "save": lambda: transfers.save(workload.shares, pool).result(),
            "load": lambda: transfers.load(workload.shares, pool).result(),
        }
        trips.append(("save", "load"))

    expected = cache[:, index]
    for out, back in trips:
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
