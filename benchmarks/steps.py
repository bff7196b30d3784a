"""The steps from a request's arrival to its first compute, beside requests that decode.

First in the simulator, on a fake GPU with the speeds of Llama 3 8B on an H100. Then, where vLLM can
run, on the real CPU engine with a GPU's step time and budget, and a tiny model.
Run from the repository's root: python -m benchmarks.steps
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from tests.engine import paced
from tests.engine.models import save_model, tokens
from tests.engine.offline import Offline
from tests.sim import busy
from tests.sim.engine import Shape
from tests.sim.run import quiet
from tests.sim.versions import MINOR
from ucm.bench.results import BenchmarkError

ROUNDS = 5  # A hit is measured this often on the real engine, where steps depend on time.


def row(name: str, cells: Iterable[object], width: int = 9) -> None:
    print(f"{name:44}" + "".join(f"{cell!s:>{width}}" for cell in cells), flush=True)


def simulate(lengths: Sequence[int]) -> None:
    """Print the steps of vLLM's own hit, of UCM's hit and of a miss, for each length."""
    row(f"Simulator, vLLM 0.{MINOR}; tokens:", lengths)
    for asynchronous in (False, True):
        steps: dict[str, list[int]] = {"vLLM's own hit": [], "UCM's hit": [], "a miss": []}
        for length in lengths:
            with (
                quiet(),
                busy.engine_for(length, Shape(asynchronous=asynchronous)) as (sim, prompt),
            ):
                hit = busy.beside_decoding(sim, prompt)
                if hit.loaded != length:
                    raise BenchmarkError(f"{length} tokens did not hit")
                own = busy.beside_decoding(sim, prompt, own_hit=True)
                miss = busy.beside_decoding(sim, sim.text(length))
            for counts, outcome in zip(steps.values(), (own, hit, miss), strict=True):
                counts.append(outcome.steps)
        for name, counts in steps.items():
            row(f"  {'async' if asynchronous else 'sync'} scheduling, {name}", counts)


def simulate_kinds(length: int = 1792) -> None:
    """Print the steps of UCM's hit for each kind of cache, with and without synchronous loads."""
    shapes = {
        "full": Shape(),
        "window": Shape("window"),
        "state": Shape("mamba"),
        "recompute": Shape(recomputes=True),
    }
    print(f"Simulator, vLLM 0.{MINOR}; UCM's hit of {length} tokens:")
    row("", shapes, width=11)
    for asynchronous in (False, True):
        for budget in ("5ms", 0):
            counts = []
            for shape in shapes.values():
                scheduled = replace(shape, asynchronous=asynchronous)
                with (
                    quiet(),
                    busy.engine_for(length, scheduled, sync_load_budget=budget) as (sim, prompt),
                ):
                    hit = busy.beside_decoding(sim, prompt)
                    if hit.loaded != length:
                        raise BenchmarkError(f"{length} tokens did not hit")
                counts.append(hit.steps)
            scheduling = "async" if asynchronous else "sync"
            row(f"  {scheduling} scheduling, sync_load_budget {budget}", counts, width=11)


def measure(model: str | Path, budget: str | int, lengths: Sequence[int]) -> None:
    """Print the steps on the real engine, with this `sync_load_budget`."""
    settings = {"cpu_size": "256MiB", "disk_size": 0, "sync_load_budget": budget}
    steps: dict[str, list[float]] = {"a miss": [], "vLLM's own hit": [], "UCM's hit": []}
    with Offline(model, settings, max_model_len=41_216, dtype="float32", **paced.ARGUMENTS) as llm:
        for length in lengths:
            prompt = tokens(length + 1, length)
            hits = []
            steps["a miss"].append(llm.call(paced.beside_decoding, prompt)[0])
            own = llm.call(paced.beside_decoding, prompt)
            steps["vLLM's own hit"].append(own[0])
            for _ in range(ROUNDS):
                llm.call(lambda llm: llm.reset_prefix_cache())
                hits.append(llm.call(paced.beside_decoding, prompt))
                if hits[-1][1:] != own[1:]:
                    raise BenchmarkError(f"{hits[-1]} is not vLLM's own hit, {own}")
            steps["UCM's hit"].append(statistics.median(hit[0] for hit in hits))
    for name, counts in steps.items():
        row(f"  sync_load_budget {budget}, {name}", counts)


def run_engine(lengths: Sequence[int]) -> None:
    row("Real engine, 1 KiB a token; tokens:", lengths)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(
            Path(folder), dtype=torch.float32, max_position_embeddings=65536, **sizes
        )
        for budget in ("5ms", 0):
            measure(model, budget, lengths)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", help="of the hits, in multiples of 256")
    lengths = parser.parse_args().tokens
    simulate(lengths or (1792, 8192, 20_480, 131_072))
    simulate_kinds()
    if MINOR == 32:  # Later versions have no build for the CPU.
        run_engine(lengths or (2048, 20_480, 40_960))
