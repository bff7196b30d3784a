"""A hit on a prefix of four times the pool, on a real engine whose tiny model has Llama 3 8B's KV.

Run from the repository's root: python -m benchmarks.streaming
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch

from tests.engine.models import save_model, save_tokenizer
from ucm.bench import ttft
from ucm.bench.engine import transfer_config
from ucm.cli.bench import add_benchmark, run_alone


class SmallPool(ttft.Ucm):
    """It saves through a large pool, and restarts with a small one."""

    def start(self, start, folder, tier):
        def with_small_pool(settings, log, arguments, environment):
            config = transfer_config({**settings, "cpu_size": "128MiB"})
            config["kv_load_failure_policy"] = "recompute"
            return start(None, log, ["--kv-transfer-config", json.dumps(config)], environment)

        self._settings["chunk_tokens"] = 128
        return super().start(with_small_pool if tier == "disk" else start, folder, tier)


def measure(arguments):
    shape = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    shape |= {"vocab_size": 30000, "max_position_embeddings": 8192}
    with tempfile.TemporaryDirectory() as model:
        save_tokenizer(save_model(Path(model), dtype=torch.float32, **shape))
        work = ttft.Work(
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
