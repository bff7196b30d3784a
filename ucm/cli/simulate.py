"""`ucm simulate`."""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

from ucm.bench.results import say
from ucm.cli.common import Commands, add_outputs, check_outputs, whole_number, whole_numbers
from ucm.settings import parse_share
from ucm.simulation import report, traffic
from ucm.simulation.block_size import MAX_BLOCK_TOKENS
from ucm.simulation.rankers import RANKERS
from ucm.simulation.replay import replay
from ucm.simulation.trace import TraceError, read


def add_to(commands: Commands) -> None:
    about = "replay a trace, and show the hit rate by capacity beside other policies and a bound"
    parser = commands.add_parser("simulate", help=about, description=about)
    source = parser.add_mutually_exclusive_group(required=True)
    about = "from trace_path, or in Mooncake's JSONL format; may be gzipped, or - for a pipe"
    source.add_argument("trace", type=Path, nargs="?", help=about)
    source.add_argument("--traffic", choices=traffic.KINDS, help="synthetic, in place of a trace")
    sizes = partial(whole_numbers, least=1, most=10**12)
    about = "memory's capacities, in the trace's blocks; by default from 1%% to 30%% of them"
    parser.add_argument("--blocks", type=sizes, metavar="N,N,...", help=about)
    about = "capacities of a disk behind that memory"
    parser.add_argument("--disk-blocks", type=sizes, metavar="N,N,...", help=about)
    about = "a budget for the disk: this share of what UCM's writes without one, such as 40%%"
    parser.add_argument("--disk-writes", type=_share, metavar="SHARE", help=about)
    about = "the tokens of each id in the trace, if its lengths do not settle that"
    kind = partial(whole_number, most=MAX_BLOCK_TOKENS)
    parser.add_argument("--block-tokens", type=kind, metavar="N", help=about)
    about = "replay only this one; may be repeated"
    parser.add_argument("--policy", action="append", choices=RANKERS, help=about)
    add_outputs(parser)
    parser.set_defaults(run=_run)


def _share(text: str) -> float:
    try:
        if share := parse_share(text):
            return share
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    raise argparse.ArgumentTypeError("it must be above 0")


def _run(arguments: argparse.Namespace) -> int:
    check_outputs(arguments)
    if arguments.disk_writes and not arguments.disk_blocks:
        raise TraceError("--disk-writes needs --disk-blocks")
    if arguments.trace:
        trace = read(arguments.trace, arguments.block_tokens)
    elif arguments.block_tokens:
        raise TraceError(f"--traffic has blocks of {traffic.BLOCK_TOKENS}; drop --block-tokens")
    else:
        trace = traffic.generate(arguments.traffic)
    different = len({key for request in trace.requests for key in request.blocks})
    capacities = arguments.blocks or sorted({different * n // 100 + 1 for n in (1, 3, 10, 30)})
    policies = dict.fromkeys(arguments.policy or RANKERS)
    rows = []
    for blocks, disk_blocks in product(capacities, arguments.disk_blocks or [0]):
        say(f"{blocks:,} blocks" + f", and {disk_blocks:,} on disk" * bool(disk_blocks))
        share, sizes = arguments.disk_writes, (blocks, disk_blocks)
        budget = share and share * replay(trace, "ucm", *sizes).disk_writes
        rows += [replay(trace, policy, *sizes, budget) for policy in policies]
    about = f"{len(trace.requests):,} requests, with blocks of {trace.block_tokens:,} tokens"
    print(f"Share of prompt tokens that hit, in {about}\n\n{report.table(rows, trace)}")
    if arguments.json:
        report.write_json(rows, arguments.json)
    if arguments.plot:
        report.write_plot(rows, trace, arguments.plot)
    return 0
