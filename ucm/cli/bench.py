"""`ucm bench`. Each benchmark imports what it needs, so that `--help` is quick."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ucm.bench.models import DEFAULT_MODEL, MODELS
from ucm.bench.results import BenchmarkError, Results
from ucm.cli.common import add_outputs, check_outputs, folders, whole_number, whole_numbers
from ucm.settings import read_settings

Measure = Callable[[argparse.Namespace], Results]


def add_to(commands: Any) -> None:
    bench = commands.add_parser("bench", help="measure UCM on this machine")
    benchmarks = bench.add_subparsers(required=True, metavar="BENCHMARK")
    about = "gather and scatter, beside one big copy, torch's indexing and vLLM's block copy"
    kernels = _add(benchmarks, "kernels", about, _kernels, 15)
    kernels.add_argument("--mib", type=whole_number, default=256, help="MiB in one batch")
    add_store(benchmarks)
    add_ttft(benchmarks)


def run_alone(parser: argparse.ArgumentParser) -> None:
    """For the scripts in benchmarks/."""
    arguments = parser.parse_args()
    try:
        arguments.run(arguments)
    except BenchmarkError as error:
        sys.exit(str(error))


def _add(benchmarks: Any, name: str, about: str, measure: Measure, rounds: int) -> Any:
    defaults = argparse.ArgumentDefaultsHelpFormatter
    parser = benchmarks.add_parser(name, help=about, description=about, formatter_class=defaults)
    return add_benchmark(parser, measure, rounds)


def add_benchmark(
    parser: argparse.ArgumentParser, measure: Measure, rounds: int
) -> argparse.ArgumentParser:
    parser.add_argument("--rounds", type=whole_number, default=rounds, help="for each contestant")
    add_outputs(parser)
    parser.set_defaults(run=_run, measure=measure)
    return parser


def add_store(benchmarks: Any, **rivals: Any) -> None:
    about = "a disk beside fio, a remote tier beside its client library, or memory beside memcpy"
    store = _add(benchmarks, "store", about, partial(_store, **rivals), 5)
    tier = store.add_mutually_exclusive_group()
    about = "to make a scratch folder in, or here"
    tier.add_argument("--disk-path", action="extend", type=folders, help=about)
    tier.add_argument("--remote-url", help="to measure in place of a disk, or UCM_REMOTE_URL")
    tier.add_argument("--memory", action="store_true", help="measure the memory tier")
    for flag, least, most, default, about in [
        ("--chunk-kib", 1, 1 << 20, "32768", "KiB in one chunk"),
        ("--concurrency", 0, 256, "0", "reads at a time, and as many writes; 0 for UCM's own"),
        ("--read-percent", 0, 100, "0,50,100", "of a pass; the rest is writes"),
    ]:
        kind = partial(whole_numbers, least=least, most=most)
        store.add_argument(flag, type=kind, default=default, metavar="N,N,...", help=about)
    store.add_argument("--key-file", help="to measure with encryption too")
    store.add_argument("--mib", type=whole_number, default=512, help="MiB in one pass")
    store.add_argument("--model", choices=MODELS, default="llama-3-8b", help="to state tokens for")


def add_ttft(benchmarks: Any, rivals: Sequence[Any] = ()) -> None:
    about = "time to first token on a real engine: without UCM, and from each tier"
    ttft = _add(benchmarks, "ttft", about, partial(_ttft, rivals=rivals), 9)
    ttft.add_argument("--model", default=DEFAULT_MODEL, help="to serve")
    ttft.add_argument("--tokens", type=whole_number, default=4097, help="in each document")
    about = "of which the device holds one"
    ttft.add_argument("--documents", type=partial(whole_number, least=2), default=3, help=about)
    ttft.add_argument("--turns", action="store_true", help="ask for a chat's next turn")
    ttft.add_argument("--dtype", default="auto", help="vLLM's; float32 is faster on older CPUs")
    ttft.add_argument("--cpu-size", default="2GiB", help="enough for all documents")
    ttft.add_argument("--disk-path", default=".", help="to make a scratch folder in")
    ttft.add_argument("--remote-url", help="to measure that tier too, or UCM_REMOTE_URL")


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


def _store(arguments: argparse.Namespace, **rivals: Any) -> Results:
    from ucm.bench import store

    given = {"disk_path": arguments.disk_path, "remote_url": arguments.remote_url}
    given["key_file"] = arguments.key_file
    given["disk_size"] = 0 if arguments.memory else "1PiB"
    named = arguments.memory or arguments.disk_path  # Then no variable may choose another tier.
    return store.run(
        read_settings(given, {}) if named else read_settings(given),
        chunk_sizes=[kib << 10 for kib in arguments.chunk_kib],
        concurrencies=arguments.concurrency,
        read_percents=arguments.read_percent,
        total=arguments.mib << 20,
        rounds=arguments.rounds,
        model=arguments.model,
        **rivals,
    )


def _ttft(arguments: argparse.Namespace, rivals: Sequence[Any]) -> Results:
    from ucm.bench import ttft

    settings = read_settings({"cpu_size": arguments.cpu_size, "remote_url": arguments.remote_url})
    sizes = (arguments.tokens, arguments.documents, arguments.rounds, arguments.turns)
    work = ttft.Work(arguments.model, *sizes, ["--dtype", arguments.dtype])
    ours = ttft.Ucm(arguments.cpu_size, settings.remote_url)
    return ttft.run(work, [ours, *rivals], arguments.disk_path)
