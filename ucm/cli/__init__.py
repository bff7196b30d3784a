"""The `ucm` command. Only a subcommand that needs torch imports it, so the others are quick."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from ucm.bench.results import BenchmarkError
from ucm.cli import bench, doctor, files, resize, serve, simulate, status
from ucm.cli.common import FAILED
from ucm.settings import SettingError
from ucm.simulation.trace import TraceError
from ucm.store import StoreError
from ucm.terminal import printable, printable_lines

EXITS = "Exit codes: 0 for all well, 1 for a problem found, 2 if the command could not do its work."


class _Parser(argparse.ArgumentParser):
    """Its subcommands get this class too."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def main(argv: Sequence[str] | None = None) -> int:
    parser: argparse.ArgumentParser
    parser = _Parser(prog="ucm", description="A KV cache for vLLM.", epilog=EXITS)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (doctor, status, resize, files, serve, bench, simulate):
        module.add_to(commands)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As into `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except ModuleNotFoundError as error:
        print(f"ucm: this needs {error.name}; run it in vLLM's environment", file=sys.stderr)
    except (BenchmarkError, OSError, SettingError, StoreError, TraceError) as error:
        print(printable_lines(f"ucm: {error}"), file=sys.stderr)
    return FAILED
