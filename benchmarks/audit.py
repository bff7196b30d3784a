"""How far recomputed chunks lie from stored ones: by rounding, and by a wrong token. The tolerance
of an audit must lie between the two.

Run from the repository's root: python -m benchmarks.audit
"""

import argparse
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from tests.engine.audits import run_batch
from tests.engine.offline import Offline
from ucm.bench.models import DEFAULT_MODEL
from ucm.connector.features.audit.audit import Auditor
from ucm.connector.keys.hashing import Chain
from ucm.connector.metadata import Difference

TOKENS = 300  # Each prompt has this many tokens, and so one whole chunk.


def round_otherwise(_: object, inputs: object, output: tuple[torch.Tensor, Any]) -> tuple[Any, Any]:
    """Stands in for another GPU kernel: a product is off by up to one in its last place."""
    values, bias = output
    noise = (torch.rand(values.shape) - 0.5) * torch.finfo(values.dtype).eps * 2
    return (values.float() * (1 + noise)).to(values.dtype), bias


def run_cases(llm: Any, batches: int) -> Iterator[str]:
    """Run each way in which a recomputed chunk can differ, and yield its name once it has run."""
    ids = llm.get_tokenizer().encode(Path("LICENSE").read_text())
    choose = random.Random(0)
    text = cycle(ids)  # It is too short for six prompts if each word is one token.
    prompts = [list(islice(text, TOKENS)) for _ in range(6)]
    for _ in range(batches):
        run_batch(llm, choose.sample(prompts, choose.randint(1, 4)))
    yield "other batches"

    model = llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.get_model()
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if name.endswith("_proj"):
                stack.enter_context(module.register_forward_hook(round_otherwise))
        for _ in range(2):
            run_batch(llm, prompts)
    yield "other rounding"

    def of_the_stored_prompt(
        chain: Chain, *span: int, stream: Callable[..., bytes] = Chain._stream
    ) -> bytes:
        with patch.object(chain, "_tokens", prompt + list(chain._tokens[TOKENS:])):
            return stream(chain, *span)

    with patch.object(Chain, "_stream", of_the_stored_prompt):
        for prompt in prompts * 2:
            at = choose.randrange(256)
            run_batch(llm, [[*prompt[:at], choose.choice(ids) + 1, *prompt[at + 1 :]]])
    yield "one other token"


def measure(llm: Any, batches: int) -> list[str]:
    """Return a line with the differences of each case. This runs in the engine's process."""
    found: list[Difference] = []
    lines = []
    with patch.object(Auditor, "_judge", lambda _, audit, news: found.extend(news.values())):
        for name in run_cases(llm, batches):
            heads, tokens, _ = zip(*found, strict=True)
            lines.append(
                f"{name}, {len(found)} chunks: worst head {min(heads):.3f} to {max(heads):.3f}, "
                f"worst token {min(tokens):.3f} to {max(tokens):.3f}"
            )
            found.clear()
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=60)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()
    settings = {"cpu_size": "512MiB", "disk_size": 0, "audit_rate": 1}
    options = {"skip_tokenizer_init": False, "max_num_batched_tokens": 200, "dtype": "bfloat16"}
    with Offline(arguments.model, settings, **options) as engine:
        print(*engine.call(measure, arguments.batches), sep="\n")
