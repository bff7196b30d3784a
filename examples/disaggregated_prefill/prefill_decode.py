"""A prefiller and a decoder behind vllm-router, with UCM between them."""

import argparse
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from ucm.bench.engine import EngineError, Router, VllmServer
from ucm.bench.models import DEFAULT_MODEL

PROMPT = "The harbour's log says: " + "a ship came in, a ship went out, " * 100 + "and then"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--remote-url", help="hand over through this tier, and not through a folder"
    )
    parser.add_argument("--peer-directory", help="hand over between peers, with this directory")
    parser.add_argument("--keep", action="store_true", help="go on serving until Ctrl-C")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if arguments.remote_url:
            shared = {"remote_url": arguments.remote_url, "disk_size": 0}
        elif arguments.peer_directory:
            peers = {"peer_directory": arguments.peer_directory, "peer_address": "127.0.0.1"}
            shared = {**peers, "disk_size": 0}
        else:
            shared = {"disk_path": str(folder / "kv")}
        # On one card, each engine takes under half of its memory.
        flags = ["--max-model-len", "2048", "--gpu-memory-utilization", "0.3"]
        engines = []
        for role in ("kv_producer", "kv_consumer"):
            print(f"Starting the {role}", flush=True)
            settings = {"cpu_size": "512MiB", **shared}
            engine = VllmServer(arguments.model, settings, folder / role, flags, role=role)
            engines.append(stack.enter_context(engine))
        prefiller, decoder = engines
        router = stack.enter_context(Router([prefiller], [decoder], folder / "router"))
        answer = router.complete(PROMPT, 12, model=arguments.model)
        print(f"...and then{answer.text}")
        loaded = sum(decoder.hits().values())
        print(f"The decoder took {loaded} prompt tokens from the prefiller.")
        if arguments.keep:
            print(f"Serving OpenAI's API at {router.url}/v1", flush=True)
            signal.pause()
    return 0 if loaded else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except EngineError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(0)
