"""Drives one peer's storage layer: python layers.py KIND PAGES CHUNK_BYTES CHUNKS

It imports nothing of UCM's, because one peer's package is also named ucm.
Each line of input gives a pass's number of reads, and is answered with the pass's seconds and
its processor time.
"""

import ctypes
import mmap
import os
import select
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

Chunks = dict[bytes, memoryview]
# A Move reads the chunks of its first argument, and at the same time writes those of its second.
Move = Callable[[Chunks, Chunks], None]

ROOT = Path("kv").resolve()


def vllm(size: int) -> Move:
    """vLLM's file tier, for chunks of `size` bytes.

    vLLM itself gives all of a request's chunks to one thread. With a job for each, all 32 work.
    """
    from vllm.v1.kv_offload.tiering.fs import io, thread_pool

    pool = thread_pool.DualQueueThreadPool(16, 16)
    direct = io.probe_o_direct(str(ROOT))

    def move(reads: Chunks, writes: Chunks) -> None:
        for chunks, enqueue, job in [
            (writes, pool.enqueue_store, io.batch_store_block),
            (reads, pool.enqueue_load, io.batch_load_block),
        ]:
            for key, view in chunks.items():
                path = f"{ROOT}/{key.hex()[:3]}/{key.hex()[3:5]}_g0/{key.hex()}.bin"
                enqueue(hash(key), 1, [partial(job, [path], view, [0], size, direct)])
        pool.wait_idle()
        assert all(good for _, good, _ in pool.get_finished())

    return move


def lmcache(size: int) -> Move:
    """LMCache's native client for file systems."""
    from lmcache.lmcache_fs import LMCacheFSClient

    # LMCache's server makes its client with these arguments.
    client = LMCacheFSClient(str(ROOT), 32, "", True, 0, 256, 0)

    def move(reads: Chunks, writes: Chunks) -> None:
        left = 0
        for chunks, submit in ((writes, client.submit_batch_set), (reads, client.submit_batch_get)):
            if chunks:
                submit([f"model@00000000@0@{key.hex()}" for key in chunks], list(chunks.values()))
                left += 1
        while left:
            select.select([client.event_fd()], [], [])
            for _, good, *error in client.drain_completions():
                assert good, error
                left -= 1

    return move


def uc_manager(size: int, engine: str) -> Move:
    """The Posix store of uc-manager, whose I/O `engine` is "psync" or "aio"."""
    fake_torch: Any = SimpleNamespace(Tensor=object)  # Only that package's annotations need torch.
    sys.modules["torch"] = fake_torch
    from importlib import import_module

    config: dict[str, Any] = dict.fromkeys(["tensor_size", "shard_size", "block_size"], size)
    config |= {"store_pipeline": "Posix", "storage_backends": [str(ROOT)], "device_id": 0}
    config |= {"io_direct": True, "posix_io_engine": engine}
    store = import_module("ucm.store.pipeline.connector").UcmPipelineStore(config)

    def submit(start: Any, chunks: Chunks) -> Any:
        addresses = [[ctypes.addressof(ctypes.c_char.from_buffer(v))] for v in chunks.values()]
        return start(list(chunks), [0] * len(chunks), addresses)

    def move(reads: Chunks, writes: Chunks) -> None:
        directions = ((store.dump_data, writes), (store.load_data, reads))
        for task in [submit(start, chunks) for start, chunks in directions if chunks]:
            store.wait(task)
        while writes and not store.lookup(list(writes)).all():
            time.sleep(0.0005)

    return move


def buffers(size: int, count: int, pages: str) -> list[memoryview]:
    """Return `count` buffers of `size` bytes, in "small" or "huge" `pages`.

    A peer's pool has small pages, unless its operator reserves huge ones.
    """
    memory = mmap.mmap(-1, size * count, mmap.MAP_PRIVATE if pages == "huge" else mmap.MAP_SHARED)
    if pages == "huge":
        memory.madvise(mmap.MADV_HUGEPAGE)
    return [memoryview(memory)[number * size :][:size] for number in range(count)]


def main() -> None:
    kind, pages = sys.argv[1:3]
    size, count = map(int, sys.argv[3:5])
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The peers log to stdout, which must carry only the answers.
    ROOT.mkdir()
    move = {"vllm": vllm, "lmcache": lmcache}.get(kind, partial(uc_manager, engine=kind))(size)
    sources = buffers(size, count, pages)
    targets = buffers(size, count, pages)
    noise = os.urandom(size + count)
    for number, source in enumerate(sources):
        source[:] = noise[number : number + size]
    for line in sys.stdin:
        split = int(line)
        chunks = [(os.urandom(16), source) for source in sources]
        # Store the chunks that will be read, and take them out of the page cache.
        move({}, dict(chunks[:split]))
        for file in filter(Path.is_file, ROOT.rglob("*")):
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for target in targets:
            target[:] = bytes(size)
        reads = {key: target for (key, _), target in zip(chunks[:split], targets, strict=False)}
        cpu_began = time.process_time()
        began = time.perf_counter()
        move(reads, dict(chunks[split:]))
        seconds = time.perf_counter() - began
        cpu_seconds = time.process_time() - cpu_began
        assert all(bytes(targets[n]) == bytes(sources[n]) for n in range(split))
        for file in filter(Path.is_file, ROOT.rglob("*")):
            file.unlink()
        print(seconds, cpu_seconds, file=answers)
    os._exit(0)


if __name__ == "__main__":
    main()
