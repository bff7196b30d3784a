"""A hit that is larger than the pool, on a real engine whose tiny model has Llama 3 8B's KV.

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

    def __init__(self, hit_mib: int, pool_mib: int, chunk_tokens: int) -> None:
        super().__init__(f"{3 * hit_mib}MiB")
        self._settings["chunk_tokens"] = str(chunk_tokens)
        self._small_size = f"{pool_mib}MiB"

    def start(self, start: ttft.Start, folder: Path, tier: str) -> VllmServer:
        def with_small_pool(
            settings: dict[str, Any], log: Path, arguments: object, environment: object
        ) -> VllmServer:
            config = transfer_config({**settings, "cpu_size": self._small_size})
            config["kv_load_failure_policy"] = "recompute"
            return start(None, log, ["--kv-transfer-config", json.dumps(config)], environment)

        return super().start(with_small_pool if tier == "disk" else start, folder, tier)


def measure(arguments: argparse.Namespace) -> Results:
    mib = arguments.tokens * arguments.layers // 32  # A token has 32 KiB of KV in each layer.
    shape = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    shape |= {"vocab_size": 30000, "max_position_embeddings": 8192}
    shape |= {"num_hidden_layers": arguments.layers}
    with tempfile.TemporaryDirectory() as model:
        save_tokenizer(save_model(Path(model), dtype=torch.float32, **shape))
        # A block is also a chunk, and takes an eighth of the small pool.
        block_tokens = 4 * arguments.pool_mib // arguments.layers
        blocks = (arguments.tokens + 2 * ttft.BLOCK_TOKENS) // block_tokens
        flags = ["--dtype", "float32", "--block-size", str(block_tokens)]
        flags += ["--num-gpu-blocks-override", str(blocks)]
        work = ttft.TtftWorkload(model, arguments.tokens, 2, arguments.rounds, False, flags)
        results = ttft.run(work, [SmallPool(mib, arguments.pool_mib, block_tokens)], ".")
    results.title = (
        f"{mib} MiB of KV; after the restart, through a pool of {arguments.pool_mib} MiB"
    )
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4097, help="the length of the hit")
    about = "four give a token 128 KiB of KV, and 16 need the largest pool"
    parser.add_argument("--layers", type=int, choices=(4, 16), default=4, help=about)
    about = "the pool after the restart"
    parser.add_argument("--pool-mib", type=int, choices=(32, 64, 128), default=128, help=about)
    run_alone(add_benchmark(parser, measure, rounds=7))
