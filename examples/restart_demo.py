"""Ask a real vLLM about a long document, kill it, and ask the next one. See `scripts/demo`."""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from ucm.bench import ttft
from ucm.bench.engine import Engine
from ucm.bench.models import DEFAULT_MODEL
from ucm.bench.results import BenchmarkError, say

QUESTION = (
    "\nQuestion: What is the code of the harbour gate?\nAnswer: The code of the harbour gate is"
)


def long_document(tokens: int) -> list[int]:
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
    prompt, answers = long_document(tokens), {}
    with tempfile.TemporaryDirectory() as folder:

        def start() -> Engine:
            say(f"Starting vLLM with {DEFAULT_MODEL}")
            settings = {"cpu_size": "512MiB", "disk_path": f"{folder}/kv"}
            return Engine(DEFAULT_MODEL, settings, Path(folder, "log"), ["--max-model-len", "4608"])

        with start() as engine:
            say("Asking")
            answers["cold"] = ttft.ask(engine, prompt, tokens=6)
            engine.forget()
            answers["from memory"] = ttft.ask(engine, prompt, "memory", 6)
            say("kill -9 for the engine's whole process group")
            store = ttft.find_store(engine)
            engine.kill()
            ttft.await_exit(store)
        with start() as engine:
            answers["from disk"] = ttft.ask(engine, prompt, "disk", 6)
    cold = answers["cold"]
    print(QUESTION + answers["from disk"].text.rstrip(), "\n")
    print(f"{'':12}{'first token':>12}{'vs cold':>10}{'cached tokens':>15}  same answer")
    for name, answer in answers.items():
        seconds, same = answer.first_token_seconds, "yes" if answer.same_as(cold) else "NO"
        speed = cold.first_token_seconds / seconds
        print(f"{name:12}{seconds:10.3f} s{speed:9.1f}x{answer.cached_tokens:15}  {same}")
    print("\nThe same answer has the cold one's tokens and log-probabilities, bit for bit.")
    return 0 if answers["from disk"].tokens == cold.tokens else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchmarkError as error:
        sys.exit(str(error))
