"""`ucm bench`. Each benchmark imports what it needs, so that `--help` is quick."""

import argparse
from typing import Any

from ucm.bench.engine import DEFAULT_MODEL
from ucm.bench.results import Results
from ucm.cli.common import add_outputs, check_outputs
from ucm.settings import read_settings

MODELS = ["llama-3-8b", "llama-3-70b", "deepseek-v3"]


def add_to(commands: Any) -> None:
    bench = commands.add_parser("bench", help="measure UCM on this machine")
    benchmarks = bench.add_subparsers(required=True, metavar="BENCHMARK")

    def add(name: str, about: str, measure: Any, rounds: int) -> Any:
        defaults = argparse.ArgumentDefaultsHelpFormatter
        parser = benchmarks.add_parser(
            name, help=about, description=about, formatter_class=defaults
        )
        parser.add_argument("--rounds", type=_count, default=rounds, help="for each contestant")
        add_outputs(parser)
        parser.set_defaults(run=_run, measure=measure)
        return parser

    about = "gather and scatter, beside one big copy and torch's indexing"
    kernels = add("kernels", about, _kernels, 15)
    kernels.add_argument("--mib", type=_count, default=256, help="MiB in one batch")

    about = "a disk beside fio, or a remote tier beside its client library"
    store = add("store", about, _store, 5)
    store.add_argument("--disk-path", action="append", help="to make a scratch folder in, or here")
    store.add_argument("--remote-url", help="to measure in place of a disk, or UCM_REMOTE_URL")
    store.add_argument("--chunk-kib", type=_count, default=32768, help="KiB in one chunk")
    store.add_argument("--mib", type=_count, default=512, help="MiB in one pass")
    store.add_argument("--model", choices=MODELS, default=MODELS[0], help="to state tokens for")

    about = "time to first token on a real engine: without UCM, and from each tier"
    ttft = add("ttft", about, _ttft, 5)
    ttft.add_argument("--model", default=DEFAULT_MODEL, help="to serve")
    ttft.add_argument("--tokens", type=_count, default=4097, help="in each prompt")
    ttft.add_argument("--turns", action="store_true", help="ask for a chat's next turn")
    ttft.add_argument("--dtype", default="auto", help="vLLM's; float32 is faster on older CPUs")
    ttft.add_argument("--cpu-size", default="1GiB", help="enough for all rounds' prompts")
    ttft.add_argument("--disk-path", default=".", help="to make a scratch folder in")


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1 << 20:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {1 << 20}")
    return int(text)


def _run(arguments: argparse.Namespace) -> int:
    check_outputs(arguments)
    results: Results = arguments.measure(arguments)
    print(results.table())
    if arguments.json:
        results.write_json(arguments.json)
    if arguments.plot:
        results.write_plot(arguments.plot)
    return 0


def _kernels(arguments: argparse.Namespace) -> Results:
    from ucm.bench import kernels

    return kernels.run(arguments.mib << 20, arguments.rounds)


def _store(arguments: argparse.Namespace) -> Results:
    from ucm.bench import store

    settings = read_settings({"disk_path": arguments.disk_path, "remote_url": arguments.remote_url})
    sizes = (arguments.chunk_kib << 10, arguments.mib << 20)
    return store.run(settings, *sizes, arguments.rounds, arguments.model)


def _ttft(arguments: argparse.Namespace) -> Results:
    from ucm.bench import ttft

    read_settings(settings := {"cpu_size": arguments.cpu_size})
    flags = ["--dtype", arguments.dtype]
    sizes = {name: getattr(arguments, name) for name in ("tokens", "rounds", "turns")}
    return ttft.run(arguments.model, settings, arguments.disk_path, arguments=flags, **sizes)
