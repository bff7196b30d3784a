"""`ucm simulate`: replays a trace at several sizes, and recommends one."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import TypeVar

from ucm import output
from ucm.bench.models import MODELS
from ucm.bench.results import say
from ucm.cli.common import (
    MAX_NUMBERS,
    Commands,
    add_command,
    add_outputs,
    check_outputs,
    whole_number,
    whole_numbers,
)
from ucm.cli.help import add_examples
from ucm.settings import format_size, parse_bytes, parse_fraction
from ucm.simulation import model_size, report, traffic
from ucm.simulation.block_size import MAX_BLOCK_TOKENS
from ucm.simulation.policies import POLICIES, UCM, UCM_WITH_COPIES
from ucm.simulation.recommendation import Recommendation, recommend
from ucm.simulation.replay import ReplayResult, Watch, replay
from ucm.simulation.requests import Trace, TraceError
from ucm.simulation.trace import read

T = TypeVar("T")

MAX_BLOCKS = 10**12
MAX_TOKEN_BYTES = 1 << 30
DEFAULT_PERCENTS = (1, 3, 10, 30)  # Memory's capacities, in percent of the trace's blocks.
VALUE_BYTES = {"auto": 2, "fp8": 1}  # The size of one number in the cache, by --kv-cache-dtype.


def add_to(commands: Commands) -> None:
    about = "replay a trace, show the hit rate at each size, and recommend a size"
    parser = add_command(commands, "simulate", about, _run, json=False)
    examples = {
        "Try sizes on a trace that an engine has recorded.": (
            "ucm simulate trace.jsonl --cpu-size 32GiB,64GiB --disk-size 2TB"
        ),
        "Get a size for agents, without a trace.": (
            "ucm simulate --traffic agents --model llama-3-8b --policy ucm"
        ),
    }
    add_examples(parser, examples)
    source = parser.add_mutually_exclusive_group(required=True)
    about = (
        "a file from trace_path or in Mooncake's JSONL format, an agent's recording, or a folder "
        "of recordings; a file may be gzipped, and - reads a pipe"
    )
    source.add_argument("trace", type=Path, nargs="?", metavar="TRACE", help=about)
    about = "replay synthetic requests of this kind (default: the trace)"
    source.add_argument("--traffic", choices=traffic.KINDS, help=about)
    _add_capacity_flags(parser)
    _add_token_size_flags(parser)
    about = (
        "a budget for the disk, as a share of what UCM writes without one, such as 40%% "
        "(default: no budget)"
    )
    parser.add_argument("--disk-writes", type=_flag(_share), metavar="SHARE", help=about)
    about = (
        "the tokens of each id in a trace; for recordings, the size to which their blocks are "
        "joined (default: what the trace's lengths fit)"
    )
    tokens = partial(whole_number, most=MAX_BLOCK_TOKENS)
    parser.add_argument("--block-tokens", type=tokens, metavar="N", help=about)
    about = "replay only this eviction policy; may be repeated (default: all)"
    policies = [*POLICIES, UCM_WITH_COPIES]
    parser.add_argument("--policy", action="append", choices=policies, help=about)
    add_outputs(parser)


def _add_capacity_flags(parser: argparse.ArgumentParser) -> None:
    """Each tier's capacity can be given in bytes, or in the trace's blocks."""
    capacities = parser.add_argument_group("capacities")
    sizes = _flag(_sizes)
    blocks = partial(whole_numbers, least=1, most=MAX_BLOCKS)

    memory = capacities.add_mutually_exclusive_group()
    about = "memory's sizes, such as 32GiB,64GiB (default: from 1%% to 30%% of the trace)"
    memory.add_argument("--cpu-size", type=sizes, metavar="SIZE,...", help=about)
    about = "the same in the trace's blocks; then no size is recommended (default: --cpu-size)"
    memory.add_argument("--blocks", type=blocks, metavar="N,N,...", help=about)

    disk = capacities.add_mutually_exclusive_group()
    about = "the sizes of a disk behind memory, such as 500GB,2TB (default: no disk)"
    disk.add_argument("--disk-size", type=sizes, metavar="SIZE,...", help=about)
    about = "the same in the trace's blocks (default: --disk-size)"
    disk.add_argument("--disk-blocks", type=blocks, metavar="N,N,...", help=about)

    device = capacities.add_mutually_exclusive_group()
    about = "the size of vLLM's own cache, in front of memory, such as 40GiB (default: left out)"
    device.add_argument("--device-size", type=_flag(parse_bytes), metavar="SIZE", help=about)
    about = "the same in the trace's blocks (default: --device-size)"
    number = partial(whole_number, least=0, most=MAX_BLOCKS)
    device.add_argument("--device-blocks", type=number, default=0, metavar="N", help=about)


def _add_token_size_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a token's size, which only a trace from trace_path knows")
    source = group.add_mutually_exclusive_group()
    about = "the KV of one token on all ranks, such as 128KiB (default: the trace's)"
    source.add_argument("--bytes-per-token", type=_flag(_token_bytes), metavar="SIZE", help=about)
    about = (
        "work that size out for a model: its folder, its name on the Hugging Face Hub, or one of "
        f"{', '.join(MODELS)} (default: none)"
    )
    source.add_argument("--model", metavar="NAME", help=about)
    about = "with --model, how vLLM keeps the cache; auto is 16 bits (default: auto)"
    group.add_argument("--kv-cache-dtype", choices=VALUE_BYTES, help=about)


def _flag(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Make an argparse type of `parse`. argparse would hide the message of a plain ValueError."""

    def parse_flag(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_flag


def _share(text: str) -> float:
    share = parse_fraction(text)
    if not share:
        raise ValueError("it must be above 0")
    return share


def _sizes(text: str) -> list[int]:
    words = text.strip(", ").split(",")
    if len(words) > MAX_NUMBERS:
        raise ValueError(f"write up to {MAX_NUMBERS} sizes")
    return sorted(set(map(parse_bytes, words)))


def _token_bytes(text: str) -> int:
    size = parse_bytes(text)
    if not 1 <= size <= MAX_TOKEN_BYTES:
        raise ValueError(f"{text!r} is not between 1 byte and {format_size(MAX_TOKEN_BYTES)}")
    return size


def _run(arguments: argparse.Namespace) -> int:
    check_outputs(arguments)
    if arguments.disk_size == [0]:  # As for the setting, 0 means that there is no disk.
        arguments.disk_size = None
    if arguments.disk_writes and not (arguments.disk_blocks or arguments.disk_size):
        raise TraceError("--disk-writes needs --disk-size or --disk-blocks")
    trace = _load_trace(arguments)
    memory = arguments.blocks or _in_blocks(trace, "--cpu-size", arguments.cpu_size)
    disk = arguments.disk_blocks or _in_blocks(trace, "--disk-size", arguments.disk_size)
    device = arguments.device_blocks
    if arguments.device_size:
        (device,) = _in_blocks(trace, "--device-size", [arguments.device_size])

    sizes = list(product(memory or _default_sizes(trace), disk or [0]))
    rows = _replay_all(trace, sizes, device, arguments)
    recommendation = None if arguments.blocks else _recommend(trace, device)
    output.write(report.describe(rows, trace, recommendation))
    if arguments.json:
        report.write_json(rows, trace, recommendation, arguments.json)
    if arguments.plot:
        report.write_plot(rows, trace, arguments.plot)
    return 0


def _load_trace(arguments: argparse.Namespace) -> Trace:
    token_bytes = _bytes_per_token(arguments)  # A fault in these flags shows before the long read.
    if arguments.trace:
        trace = read(arguments.trace, arguments.block_tokens)
    elif arguments.block_tokens:
        raise TraceError(f"--traffic has blocks of {traffic.BLOCK_TOKENS}; drop --block-tokens")
    else:
        trace = traffic.generate(arguments.traffic)
    if trace.requests[0].time is None:
        say("Not every request has a timestamp in milliseconds, so one comes each second.")
    if token_bytes:
        return trace._replace(block_bytes=token_bytes * trace.block_tokens)
    return trace


def _bytes_per_token(arguments: argparse.Namespace) -> int | None:
    """The size of a token that the flags give, if any."""
    if not arguments.model:
        if arguments.kv_cache_dtype:
            raise TraceError("--kv-cache-dtype needs --model")
        given: int | None = arguments.bytes_per_token
        return given
    value_bytes = VALUE_BYTES[arguments.kv_cache_dtype or "auto"]
    if arguments.model.lower() in MODELS:
        return MODELS[arguments.model.lower()] // VALUE_BYTES["auto"] * value_bytes
    return model_size.bytes_per_token(arguments.model, value_bytes)


def _in_blocks(trace: Trace, flag: str, sizes: list[int] | None) -> list[int]:
    """Turn the `sizes` in bytes that `flag` has given into the trace's blocks."""
    if not sizes:
        return []
    if not trace.block_bytes:
        raise TraceError(
            f"{flag} needs the size of a token, which the trace does not tell: "
            "add --model or --bytes-per-token"
        )
    if min(sizes) < trace.block_bytes:
        block = format_size(trace.block_bytes)
        raise TraceError(f"{flag}: {format_size(min(sizes))} is less than one block of {block}")
    if max(sizes) > MAX_BLOCKS * trace.block_bytes:
        raise TraceError(f"{flag}: a replay takes up to {MAX_BLOCKS:,} blocks")
    return sorted({size // trace.block_bytes for size in sizes})


def _default_sizes(trace: Trace) -> list[int]:
    different = len({key for request in trace.requests for key in request.blocks})
    return sorted({different * percent // 100 + 1 for percent in DEFAULT_PERCENTS})


def _replay_all(
    trace: Trace, sizes: list[tuple[int, int]], device_blocks: int, arguments: argparse.Namespace
) -> list[ReplayResult]:
    """Replay each policy at each of `sizes`, which are the blocks of memory and of the disk."""
    policies = list(dict.fromkeys(arguments.policy or POLICIES))
    if device_blocks and not arguments.policy:
        policies.insert(1, UCM_WITH_COPIES)
    rows: list[ReplayResult] = []
    for blocks, disk_blocks in sizes:
        budget = None
        if arguments.disk_writes:
            budget = arguments.disk_writes * replay(trace, UCM, blocks, disk_blocks).disk_writes
        for policy in policies:
            what = f"{len(rows) + 1} of {len(sizes) * len(policies)}: {policy}, "
            what += report.format_capacity(blocks, trace)
            if disk_blocks:
                what += f", and {report.format_capacity(disk_blocks, trace)} on disk"
            watch = _announce(what)
            rows.append(replay(trace, policy, blocks, disk_blocks, budget, device_blocks, watch))
    return rows


def _recommend(trace: Trace, device_blocks: int) -> Recommendation:
    def replay_one_tier(policy: str, blocks: int) -> ReplayResult:
        watch = _announce(f"Looking for a size: {report.format_capacity(blocks, trace)}")
        return replay(trace, policy, blocks, device_blocks=device_blocks, watch=watch)

    return recommend(trace, replay_one_tier)


def _announce(what: str) -> Watch:
    """Tell of a replay: on a terminal with a bar, and elsewhere with a line."""
    if not output.shows_progress():
        say(what)
    return partial(output.progress, what=what)
