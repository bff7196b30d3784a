"""`ucm bench`. Each benchmark imports what it needs, so that `--help` is quick."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ucm import output
from ucm.bench.models import DEFAULT_MODEL, MODELS
from ucm.bench.results import BenchmarkError, Results
from ucm.cli.common import add_outputs, check_outputs, folders, whole_number, whole_numbers
from ucm.cli.help import DEFAULT, add_examples
from ucm.output import GOOD, TITLE, Cell, Part, Styled, Table
from ucm.settings import read_settings

Measure = Callable[[argparse.Namespace], Results]


def add_to(commands: Any) -> None:
    about = "measure UCM on this machine"
    bench = commands.add_parser("bench", help=about, description=about)
    add_examples(bench, {"Measure a drive.": "ucm bench store --disk-path /mnt/nvme"})
    benchmarks = bench.add_subparsers(required=True, metavar="BENCHMARK")
    about = "gather and scatter, beside one big copy, torch's indexing and vLLM's block copy"
    kernels = _add(benchmarks, "kernels", about, _kernels, rounds=15)
    add_examples(kernels, {"Measure copies to and from the device.": "ucm bench kernels --mib 512"})
    about = f"the MiB in one batch {DEFAULT}"
    kernels.add_argument("--mib", type=whole_number, default=256, metavar="N", help=about)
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
    parser = benchmarks.add_parser(name, help=about, description=about)
    return add_benchmark(parser, measure, rounds)


def add_benchmark(
    parser: argparse.ArgumentParser, measure: Measure, rounds: int
) -> argparse.ArgumentParser:
    """Make `parser` run `measure` and report its results. `rounds` is the default of --rounds."""
    about = f"the number of samples of each contestant {DEFAULT}"
    parser.add_argument("--rounds", type=whole_number, default=rounds, metavar="N", help=about)
    add_outputs(parser)
    parser.set_defaults(run=_run, measure=measure)
    return parser


def add_store(benchmarks: Any, **rivals: Any) -> None:
    """Add `ucm bench store`. The keyword `rivals` may add contestants, as in `store.run`."""
    about = "a disk beside fio, a remote tier beside its client library, or memory beside memcpy"
    store = _add(benchmarks, "store", about, partial(_store, **rivals), rounds=5)
    examples = {
        "Measure a drive.": "ucm bench store --disk-path /mnt/nvme",
        "Measure a remote tier.": "ucm bench store --remote-url valkey://cache:6379",
    }
    add_examples(store, examples)
    tier = store.add_mutually_exclusive_group()
    about = "where to make a scratch folder (default: $UCM_DISK_PATH, or else the current folder)"
    tier.add_argument("--disk-path", action="extend", type=folders, metavar="FOLDER", help=about)
    about = "measure this remote tier, not a disk (default: $UCM_REMOTE_URL, or else none)"
    tier.add_argument("--remote-url", metavar="URL", help=about)
    tier.add_argument("--memory", action="store_true", help="measure the memory tier")
    for flag, least, most, default, about in [
        ("--chunk-kib", 1, 1 << 20, "32768", "the KiB in one chunk"),
        ("--concurrency", 0, 256, "0", "reads at a time, and as many writes; 0 for UCM's own"),
        ("--read-percent", 0, 100, "0,50,100", "the percentage of reads; the rest is writes"),
    ]:
        kind = partial(whole_numbers, least=least, most=most)
        about += f" {DEFAULT}"
        store.add_argument(flag, type=kind, default=default, metavar="N,N,...", help=about)
    about = "also measure encryption, with the keys in this file (default: none)"
    store.add_argument("--key-file", metavar="FILE", help=about)
    about = f"the MiB in one pass {DEFAULT}"
    store.add_argument("--mib", type=whole_number, default=512, metavar="N", help=about)
    about = f"the model in whose tokens the speed is also given {DEFAULT}"
    store.add_argument("--model", choices=MODELS, default="llama-3-8b", help=about)


def add_ttft(benchmarks: Any, rivals: Sequence[Any] = ()) -> None:
    """Add `ucm bench ttft`. `rivals` are other caches that race beside UCM."""
    about = "time to first token on a real engine: without UCM, and from each tier"
    ttft = _add(benchmarks, "ttft", about, partial(_ttft, rivals=rivals), rounds=9)
    example = "ucm bench ttft --model Qwen/Qwen3-8B --tokens 16385 --cpu-size 16GiB"
    add_examples(ttft, {"See what a hit gains on long documents.": example})
    about = f"the model to serve {DEFAULT}"
    ttft.add_argument("--model", default=DEFAULT_MODEL, metavar="NAME", help=about)
    about = f"the number of tokens in each document {DEFAULT}"
    ttft.add_argument("--tokens", type=whole_number, default=4097, metavar="N", help=about)
    about = f"the number of documents, of which the device holds one {DEFAULT}"
    several = partial(whole_number, least=2)
    ttft.add_argument("--documents", type=several, default=3, metavar="N", help=about)
    ttft.add_argument("--turns", action="store_true", help="ask for a chat's next turn")
    about = f"vLLM's --dtype; float32 is faster on older CPUs {DEFAULT}"
    ttft.add_argument("--dtype", default="auto", metavar="NAME", help=about)
    about = f"the memory tier's size, such as 16GiB, which must hold all documents {DEFAULT}"
    ttft.add_argument("--cpu-size", default="2GiB", metavar="SIZE", help=about)
    about = "where to make a scratch folder (default: the current folder)"
    ttft.add_argument("--disk-path", default=".", metavar="FOLDER", help=about)
    about = "measure this remote tier too (default: $UCM_REMOTE_URL, or else none)"
    ttft.add_argument("--remote-url", metavar="URL", help=about)


def _run(arguments: argparse.Namespace) -> int:
    check_outputs(arguments)
    results: Results = arguments.measure(arguments)
    # `ucm bench kernels` also runs on a bare GPU host, which has no rich.
    if sys.stdout.isatty() and arguments.measure is not _kernels:
        output.write(_describe(results))
    else:
        print(results.table())
    if arguments.json:
        results.write_json(arguments.json)
    if arguments.plot:
        results.write_plot(arguments.plot)
    return 0


def _describe(results: Results) -> Iterator[Part]:
    """The results for a terminal, with the best median of each comparison in colour."""
    yield Styled(results.title, TITLE)
    for group in results.groups:
        choose_best = max if group.unit.endswith("/s") else min
        best = choose_best(group.samples, key=group.median, default=None)
        rows: list[list[Cell]] = []
        for name in group.samples:
            median, p99, spread, ratio = group.summary(name).values()
            shown = Styled(f"{median:.4g}", GOOD if name == best else "")
            rows.append([name, shown, f"{p99:.4g}", f"{spread:.0%}", f"{ratio:.3g}"])
        headings = [f"{group.title}, {group.unit}", "median", "p99", "spread", "ratio"]
        yield ""
        yield Table(rows, headings, right=range(1, len(headings)))
    yield ""
    yield from results.notes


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
