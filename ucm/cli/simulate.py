"""`ucm simulate`."""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

from ucm import output
from ucm.bench.results import say
from ucm.cli.common import Commands, add_outputs, check_outputs, whole_number, whole_numbers
from ucm.settings import parse_fraction
from ucm.simulation import report, traffic
from ucm.simulation.block_size import MAX_BLOCK_TOKENS
from ucm.simulation.policies import POLICIES, UCM, UCM_WITH_COPIES
from ucm.simulation.replay import ReplayResult, replay
from ucm.simulation.requests import Trace, TraceError
from ucm.simulation.trace import read

MAX_BLOCKS = 10**12
DEFAULT_PERCENTS = (1, 3, 10, 30)  # Memory's capacities, in percent of the trace's blocks.


def add_to(commands: Commands) -> None:
    about = "replay a trace, and show the hit rate by capacity beside other policies and a bound"
    parser = commands.add_parser("simulate", help=about, description=about)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "trace",
        type=Path,
        nargs="?",
        help="a file from trace_path or in Mooncake's JSONL format, an agent's recording, or a "
        "folder of recordings; a file may be gzipped, and - reads a pipe",
    )
    source.add_argument("--traffic", choices=traffic.KINDS, help="synthetic, in place of a trace")
    sizes = partial(whole_numbers, least=1, most=MAX_BLOCKS)
    parser.add_argument(
        "--blocks",
        type=sizes,
        metavar="N,N,...",
        help="memory's capacities, in the trace's blocks; by default from 1%% to 30%% of them",
    )
    parser.add_argument(
        "--disk-blocks", type=sizes, metavar="N,N,...", help="capacities of a disk behind memory"
    )
    parser.add_argument(
        "--device-blocks",
        type=partial(whole_number, least=0, most=MAX_BLOCKS),
        default=0,
        metavar="N",
        help="the capacity of vLLM's own cache, in front of memory; by default it is left out",
    )
    parser.add_argument(
        "--disk-writes",
        type=_fraction,
        metavar="SHARE",
        help="a budget for the disk: this fraction of what UCM writes without one, such as 40%%",
    )
    parser.add_argument(
        "--block-tokens",
        type=partial(whole_number, most=MAX_BLOCK_TOKENS),
        metavar="N",
        help="the tokens of each id in a trace, if its lengths do not settle that; "
        "for recordings, the size to which their blocks are joined",
    )
    parser.add_argument(
        "--policy",
        action="append",
        choices=[*POLICIES, UCM_WITH_COPIES],
        help="replay only this one; may be repeated",
    )
    add_outputs(parser)
    parser.set_defaults(run=_run)


def _fraction(text: str) -> float:
    try:
        fraction = parse_fraction(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not fraction:
        raise argparse.ArgumentTypeError("it must be above 0")
    return fraction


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
    if trace.requests[0].time is None:
        say("Not every request has a timestamp in milliseconds, so one comes each second.")
    rows = _replay_all(trace, arguments)
    about = f"{len(trace.requests):,} requests, with blocks of {trace.block_tokens:,} tokens"
    print(f"Share of prompt tokens that hit, in {about}\n\n{report.table(rows, trace)}")
    if arguments.device_blocks and not arguments.disk_blocks:
        print(
            "\nUCM reads back from a disk what the device evicts. Hits on that disk are left out."
        )
    if arguments.json:
        report.write_json(rows, arguments.json)
    if arguments.plot:
        report.write_plot(rows, trace, arguments.plot)
    return 0


def _replay_all(trace: Trace, arguments: argparse.Namespace) -> list[ReplayResult]:
    policies = list(dict.fromkeys(arguments.policy or POLICIES))
    if arguments.device_blocks and not arguments.policy:
        policies.insert(1, UCM_WITH_COPIES)
    sizes = list(product(arguments.blocks or _default_sizes(trace), arguments.disk_blocks or [0]))
    rows: list[ReplayResult] = []
    for blocks, disk_blocks in sizes:
        budget = None
        if arguments.disk_writes:
            budget = arguments.disk_writes * replay(trace, UCM, blocks, disk_blocks).disk_writes
        for policy in policies:
            what = f"{len(rows) + 1} of {len(sizes) * len(policies)}: {policy}, {blocks:,} blocks"
            if disk_blocks:
                what += f", and {disk_blocks:,} on disk"
            if not output.shows_progress():
                say(what)
            watch = partial(output.progress, what=what)
            rows.append(
                replay(trace, policy, blocks, disk_blocks, budget, arguments.device_blocks, watch)
            )
    return rows


def _default_sizes(trace: Trace) -> list[int]:
    different = len({key for request in trace.requests for key in request.blocks})
    return sorted({different * percent // 100 + 1 for percent in DEFAULT_PERCENTS})
