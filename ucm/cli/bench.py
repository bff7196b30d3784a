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
    kernels = _add(benchmarks, "kernels", about, _kernels, rounds=15)
    kernels.add_argument("--mib", type=whole_number, default=256, help="MiB in one batch")
    add_store(benchmarks)
    add_ttft(benchmarks)


def run_alone(parser: argparse.ArgumentParser) -> None:
    """Run a parser from `add_benchmark` as a program of its own, for a script in benchmarks/."""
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
    """Make `parser` run `measure` and report its results. `rounds` is the default of --rounds."""
    about = "samples of each contestant"
    parser.add_argument("--rounds", type=whole_number, default=rounds, help=about)
    add_outputs(parser)
    parser.set_defaults(run=_run, measure=measure)
    return parser


def add_store(benchmarks: Any, **rivals: Any) -> None:
    """Add `ucm bench store`. The keyword `rivals` may add contestants, as in `store.run`."""
    about = "a disk beside fio, a remote tier beside its client library, or memory beside memcpy"
    store = _add(benchmarks, "store", about, partial(_store, **rivals), rounds=5)
    tier = store.add_mutually_exclusive_group()
    about = "where to make a scratch folder; the current folder by default"
    tier.add_argument("--disk-path", action="extend", type=folders, help=about)
    tier.add_argument("--remote-url", help="measure this tier, not a disk; or UCM_REMOTE_URL")
    tier.add_argument("--memory", action="store_true", help="measure the memory tier")
    for flag, least, most, default, about in [
        ("--chunk-kib", 1, 1 << 20, "32768", "KiB in one chunk"),
        ("--concurrency", 0, 256, "0", "reads at a time, and as many writes; 0 for UCM's own"),
        ("--read-percent", 0, 100, "0,50,100", "reads in a pass; the rest is writes"),
    ]:
        kind = partial(whole_numbers, least=least, most=most)
        store.add_argument(flag, type=kind, default=default, metavar="N,N,...", help=about)
    store.add_argument("--key-file", help="measure with these keys for encryption too")
    store.add_argument("--mib", type=whole_number, default=512, help="MiB in one pass")
    about = "the model in whose tokens the speed is also given"
    store.add_argument("--model", choices=MODELS, default="llama-3-8b", help=about)


def add_ttft(benchmarks: Any, rivals: Sequence[Any] = ()) -> None:
    """Add `ucm bench ttft`. `rivals` are other caches that race beside UCM."""
    about = "time to first token on a real engine: without UCM, and from each tier"
    ttft = _add(benchmarks, "ttft", about, partial(_ttft, rivals=rivals), rounds=9)
    ttft.add_argument("--model", default=DEFAULT_MODEL, help="the model to serve")
    ttft.add_argument("--tokens", type=whole_number, default=4097, help="tokens in each document")
    about = "the number of documents, of which the device holds one"
    ttft.add_argument("--documents", type=partial(whole_number, least=2), default=3, help=about)
    ttft.add_argument("--turns", action="store_true", help="ask for a chat's next turn")
    about = "vLLM's --dtype; float32 is faster on older CPUs"
    ttft.add_argument("--dtype", default="auto", help=about)
    ttft.add_argument("--cpu-size", default="2GiB", help="the pool, which must hold all documents")
    ttft.add_argument("--disk-path", default=".", help="where to make a scratch folder")
    ttft.add_argument("--remote-url", help="measure this tier too; or UCM_REMOTE_URL")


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

    given = {
        "disk_path": arguments.disk_path,
        "disk_size": 0 if arguments.memory else "1PiB",
        "remote_url": arguments.remote_url,
        "key_file": arguments.key_file,
    }
    if arguments.memory or arguments.disk_path:
        # A flag has named the tier, so no variable may choose another.
        settings = read_settings(given, environ={})
    else:
        settings = read_settings(given)
    return store.run(
        settings,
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
    work = ttft.TtftWorkload(
        model=arguments.model,
        tokens=arguments.tokens,
        documents=arguments.documents,
        rounds=arguments.rounds,
        turns=arguments.turns,
        arguments=["--dtype", arguments.dtype],
    )
    ours = ttft.Ucm(arguments.cpu_size, settings.remote_url)
    return ttft.run(work, [ours, *rivals], arguments.disk_path)
