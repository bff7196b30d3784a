"""Ask a real vLLM about a long document, kill it, and ask the next one. See `scripts/demo`."""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from ucm.bench import ttft
from ucm.bench.engine import VllmServer
from ucm.bench.models import DEFAULT_MODEL
from ucm.bench.private_store import await_exit, find_store
from ucm.bench.results import BenchmarkError, say
from ucm.output import table

QUESTION = (
    "\nQuestion: What is the code of the harbour gate?\nAnswer: The code of the harbour gate is"
)


def long_document(tokens: int) -> list[int]:
    """A harbour's log that ends in the `QUESTION`, as exactly `tokens` tokens."""
    choose = random.Random(0)
    ships = ["Petrel", "Halcyon", "Marigold", "Osprey", "Tern", "Corsair"]
    goods = ["timber", "salt", "wool", "coffee", "slate", "barley"]
    days = [
        f"Day {day}: the {choose.choice(ships)} unloaded {choose.randint(2, 90)} tons of "
        f"{choose.choice(goods)}.\n"
        for day in range(1, 400)
    ]
    encode = AutoTokenizer.from_pretrained(DEFAULT_MODEL).encode
    ending = encode("\nThe code of the harbour gate is 7291.\n" + "".join(days[-9:]) + QUESTION)
    return [*encode("".join(days))[: tokens - len(ending)], *ending]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4097, choices=[513, 1025, 2049, 4097])
    tokens = parser.parse_args().tokens
    print(f"A harbour's log of {tokens} tokens, and a question about it.", flush=True)
    prompt = long_document(tokens)
    answers = {}
    with tempfile.TemporaryDirectory() as folder:

        def start() -> VllmServer:
            say(f"Starting vLLM with {DEFAULT_MODEL}")
            settings = {"cpu_size": "512MiB", "disk_path": f"{folder}/kv"}
            return VllmServer(
                DEFAULT_MODEL, settings, Path(folder, "log"), ["--max-model-len", "4608"]
            )

        with start() as engine:
            say("Asking")
            answers["cold"] = ttft.ask(engine, prompt, tokens=6)
            engine.forget()
            answers["from memory"] = ttft.ask(engine, prompt, "memory", 6)
            say("kill -9 for the engine's whole process group")
            store = find_store(engine)
            engine.kill()
            await_exit(store)
        with start() as engine:
            answers["from disk"] = ttft.ask(engine, prompt, "disk", 6)
    cold = answers["cold"]
    print(QUESTION + answers["from disk"].text.rstrip(), "\n")
    rows = [["", "first token", "vs cold", "cached tokens", "same answer"]]
    for name, answer in answers.items():
        seconds = answer.first_token_seconds
        speedup = cold.first_token_seconds / seconds
        same = "yes" if answer.same_as(cold) else "NO"
        rows.append([name, f"{seconds:.3f} s", f"{speedup:.1f}x", str(answer.cached_tokens), same])
    print("\n".join(table(rows, right=[1, 2, 3])))
    print("\nThe same answer has the cold one's tokens and log-probabilities, bit for bit.")
    return 0 if answers["from disk"].tokens == cold.tokens else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchmarkError as error:
        sys.exit(str(error))
