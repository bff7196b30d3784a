"""A hit on a prefix of four times the pool, on a real engine whose tiny model has Llama 3 8B's KV.

Run from the repository's root: python -m benchmarks.streaming
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from tests.engine.models import save_model, save_tokenizer
from ucm.bench import ttft
from ucm.bench.engine import VllmServer, transfer_config
from ucm.bench.results import Results
from ucm.cli.bench import add_benchmark, run_alone


class SmallPool(ttft.Ucm):
    """A contestant that saves through a large pool, and restarts with a small one."""

    def start(self, start: ttft.Start, folder: Path, tier: str) -> VllmServer:
        def with_small_pool(
            settings: dict[str, Any], log: Path, arguments: object, environment: object
        ) -> VllmServer:
            config = transfer_config({**settings, "cpu_size": "128MiB"})
            config["kv_load_failure_policy"] = "recompute"
            return start(None, log, ["--kv-transfer-config", json.dumps(config)], environment)

        self._settings["chunk_tokens"] = "128"
        return super().start(with_small_pool if tier == "disk" else start, folder, tier)


def measure(arguments: argparse.Namespace) -> Results:
    shape = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    shape |= {"vocab_size": 30000, "max_position_embeddings": 8192}
    with tempfile.TemporaryDirectory() as model:
        save_tokenizer(save_model(Path(model), dtype=torch.float32, **shape))
        work = ttft.TtftWorkload(
            model, arguments.tokens, 2, arguments.rounds, False, ["--dtype", "float32"]
        )
        results = ttft.run(work, [SmallPool("2GiB")], ".")
    results.title = (
        f"{arguments.tokens // 8} MiB of KV; after the restart, through a pool of 128 MiB"
    )
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4097)
    run_alone(add_benchmark(parser, measure, rounds=7))
