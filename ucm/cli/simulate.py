"""`ucm simulate`."""

import argparse
import json
from functools import partial
from pathlib import Path

from ucm.bench import trace
from ucm.cli.common import Commands, add_outputs, check_outputs, whole_numbers


def add_to(commands: Commands) -> None:
    about = "replay a trace, and show the hit rate by capacity beside LRU and Belady's bound"
    parser = commands.add_parser("simulate", help=about, description=about)
    parser.add_argument("trace", type=Path, help="in Mooncake's JSONL format")
    about = "capacities, in the trace's blocks of 512 tokens; by default from 1%% to 30%% of them"
    kind = partial(whole_numbers, least=1, most=10**12)
    parser.add_argument("--blocks", type=kind, metavar="N,N,...", help=about)
    add_outputs(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    check_outputs(arguments)
    requests = trace.read(arguments.trace)
    different = len({key for request in requests for key in request.blocks})
    capacities = arguments.blocks or sorted({different * n // 100 + 1 for n in (1, 3, 10, 30)})
    rows = trace.simulate(requests, capacities)
    print(f"Share of prompt tokens that hit, in {len(requests):,} requests\n\n{trace.table(rows)}")
    if arguments.json:
        arguments.json.write_text(json.dumps([row._asdict() for row in rows], indent=1) + "\n")
    if arguments.plot:
        trace.write_plot(rows, arguments.plot)
    return 0
