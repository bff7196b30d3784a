"""How far real models' KV shrinks, and how fast one core encodes and decodes stored chunks.

Each model reads a text. Its KV is cut into chunks in UCM's order of bytes, and converted to each
dtype as vLLM does without scales. The speeds count the chunks' own bytes, and include the checksum.

Run from the repository's root: python -m benchmarks.compression
"""

import argparse
import secrets
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

from ucm import paging
from ucm.bench.results import BenchmarkError, Results, race
from ucm.cli.bench import add_benchmark, run_alone
from ucm.cli.common import whole_number
from ucm.settings import Settings
from ucm.store import chunk
from ucm.store.compression import stored
from ucm.store.encryption import Encrypted

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8 e4m3": torch.float8_e4m3fn,
    "fp8 e5m2": torch.float8_e5m2,
}
KEY = bytes(chunk.KEY_BYTES)


def compute_kv(name: str, text: str, tokens: int) -> torch.Tensor:
    """Return a model's KV as [head, layer, token, value], with a token's K before its V."""
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    if ids.shape[1] < tokens:
        raise BenchmarkError(f"the text has only {ids.shape[1]} tokens")
    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        layers = model(ids[:, :tokens], use_cache=True).past_key_values.layers
    return torch.stack([torch.cat([each.keys[0], each.values[0]], dim=-1) for each in layers], 1)


def slots_of(kv: torch.Tensor, total: int) -> list[memoryview]:
    """Put the chunks into slots, and repeat them until they take at least `total` bytes."""
    slots: list[memoryview] = []
    while sum(map(len, slots)) < total:
        for part in torch.split(kv, Settings.chunk_tokens, dim=2):
            payload = part.contiguous().view(torch.uint8).numpy().tobytes()
            slot = paging.allocate(chunk.slot_size(len(payload)))
            chunk.write_header(slot, KEY, len(payload), 0, b"\x80")
            slot[chunk.HEADER_BYTES :][: len(payload)] = payload
            slots.append(slot)
    return slots


class Trip:
    """One way to store these slots and to get them back, without any storage in between."""

    def __init__(self, slots: list[memoryview], codec: chunk.Codec, compress: bool) -> None:
        self._slots = slots
        self._codec = codec
        self._compress = compress
        self._targets = [paging.allocate(len(slot)) for slot in slots]
        self._stored = []
        for slot in slots:
            with stored.encode(codec, slot, compress) as data:
                self._stored.append(paging.allocate(len(data)))
                self._stored[-1][:] = data
        self.fraction = sum(map(len, self._stored)) / sum(map(len, slots))

    def encode(self) -> None:
        for slot in self._slots:
            with stored.encode(self._codec, slot, self._compress):
                pass

    def decode(self) -> None:
        """An uncompressed chunk is also copied into its slot, as one from S3 is."""
        for data, target in zip(self._stored, self._targets, strict=True):
            stored.decode(self._codec, data, target, KEY)

    def check(self) -> None:
        for slot, target in zip(self._slots, self._targets, strict=True):
            if bytes(slot[chunk.HEADER_BYTES :]) != bytes(target[chunk.HEADER_BYTES :]):
                raise BenchmarkError("a chunk came back with other bytes")


def compare(results: Results, title: str, kv: torch.Tensor, arguments: argparse.Namespace) -> None:
    """Race the ways to store this KV, and note how far it shrinks."""
    slots = slots_of(kv, arguments.mib << 20)
    trips = {"compressed": Trip(slots, chunk.PLAIN, compress=True)}
    if kv.dtype == torch.bfloat16:
        encrypted = Encrypted([secrets.token_bytes(32)])
        trips["compressed and encrypted"] = Trip(slots, encrypted, compress=True)
        trips["as it is"] = Trip(slots, chunk.PLAIN, compress=False)
        trips["encrypted"] = Trip(slots, encrypted, compress=False)
    contestants: dict[str, Callable[[], object]] = {}
    for name, trip in trips.items():
        contestants[f"decoding, {name}"] = trip.decode
        contestants[f"encoding, {name}"] = trip.encode
    race(results.group(title, "GB/s"), contestants, arguments.rounds, sum(map(len, slots)))
    for trip in trips.values():
        trip.check()
    results.notes.append(f"{title}: stored in {trips['compressed'].fraction:.3f} of its bytes.")


def measure(arguments: argparse.Namespace) -> Results:
    text = arguments.text.read_text()
    results = Results(f"The KV of {arguments.tokens} tokens of {arguments.text}, on one core")
    for model in arguments.model or MODELS:
        kv = compute_kv(model, text, arguments.tokens)
        for name, dtype in DTYPES.items():
            compare(results, f"{Path(model).name}, {name}", kv.to(dtype), arguments)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help="repeat the flag for several models")
    parser.add_argument("--text", type=Path, default="README.md", help="what the models read")
    parser.add_argument("--tokens", type=whole_number, default=1024)
    about = "MiB in one pass, which should be more than the processor's cache"
    parser.add_argument("--mib", type=whole_number, default=128, help=about)
    run_alone(add_benchmark(parser, measure, rounds=9))
