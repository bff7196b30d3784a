"""The `ucm` command. Only a subcommand that needs torch imports it, so the others are quick."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

from ucm.bench.results import BenchmarkError
from ucm.cli import (
    archive,
    bench,
    clear,
    doctor,
    drain,
    listing,
    resize,
    serve,
    simulate,
    status,
    verify,
    warm,
)
from ucm.cli.common import DISTRIBUTION, FAILED, INTERRUPTED
from ucm.cli.help import add_examples
from ucm.settings import SettingError
from ucm.simulation.trace import TraceError
from ucm.store import StoreError
from ucm.terminal import printable, printable_lines

# These are the modules that add subcommands, in the order of the help.
COMMANDS = (
    doctor,
    status,
    resize,
    listing,
    verify,
    clear,
    warm,
    archive,
    serve,
    drain,
    bench,
    simulate,
)
EXITS = "Exit codes: 0 for all well, 1 for a problem found, 2 if the command could not do its work."


class _Parser(argparse.ArgumentParser):
    """A parser whose errors hold no control characters. argparse uses it for subcommands too."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


class _ShowVersion(argparse.Action):
    """Looks the version up only on request, so that the rest runs from a bare checkout too."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        print(f"ucm {metadata.version(DISTRIBUTION)}")
        parser.exit()


def make_parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser
    parser = _Parser(prog="ucm", description="A KV cache for vLLM.", epilog=EXITS)
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    examples = {"Check this machine.": "ucm doctor", "See what the cache gains.": "ucm status"}
    add_examples(parser, examples)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        module.add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return its exit code."""
    try:
        arguments = make_parser().parse_args(argv)
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python's last flush of stdout must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except ModuleNotFoundError as error:
        print(f"ucm: this needs {error.name}; run it in vLLM's environment", file=sys.stderr)
    except (BenchmarkError, OSError, SettingError, StoreError, TraceError) as error:
        print(printable_lines(f"ucm: {error}"), file=sys.stderr)
    return FAILED
