"""Flags and output that several subcommands use."""

import argparse
import json
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import TypeAlias

from ucm import output, typed_paths
from ucm.bench.results import BenchmarkError
from ucm.cli.help import SETTING_FLAGS
from ucm.settings import PARSERS, Settings, format_size, read_settings

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Run = Callable[[argparse.Namespace], int]  # Carries out a subcommand, and returns its exit code.

DISTRIBUTION = "unified-cache-manager"  # The name by which pip knows UCM.
MAX_NUMBERS = 64  # The most numbers that one flag may list.

# These are the exit codes besides 0.
PROBLEM = 1  # The command has found a problem.
FAILED = 2  # The command could not do its work.
INTERRUPTED = 130  # The user has pressed Ctrl-C.


def add_command(
    commands: Commands, name: str, about: str, run: Run, json: bool = True
) -> argparse.ArgumentParser:
    """Add a subcommand with the help text `about`. With `json`, it gets --json for `show`."""
    parser = commands.add_parser(name, help=about, description=about)
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.set_defaults(run=run)
    return parser


def add_settings(parser: argparse.ArgumentParser, *names: str, **defaults: str) -> None:
    """Add a flag for each of the settings `names`, such as --cpu-size for cpu_size.

    `defaults` describe what this command does without a setting, where that is not the usual.
    """
    for name in names:
        flag = f"--{name.replace('_', '-')}"
        placeholder, meaning, default = SETTING_FLAGS[name]
        about = f"{meaning} (default: $UCM_{name.upper()}, or else {defaults.get(name, default)})"
        if name == "disk_path":
            parser.add_argument(
                flag, metavar=placeholder, help=about, action="extend", type=folders
            )
        else:
            parser.add_argument(flag, metavar=placeholder, help=about)


def settings_from(arguments: argparse.Namespace) -> Settings:
    """The settings that the flags of `add_settings`, the variables and the config file give."""
    return read_settings({key: value for key, value in vars(arguments).items() if key in PARSERS})


def folders(text: str) -> list[str]:
    """The argparse type of a flag that names one folder or several."""
    try:
        return typed_paths.folders(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def whole_number(text: str, least: int = 1, most: int = 1 << 20) -> int:
    """The argparse type of a flag that takes one number from `least` to `most`."""
    if not text.strip().isdecimal() or len(text) > 40 or not least <= int(text) <= most:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
    return int(text)


def whole_numbers(text: str, least: int, most: int) -> list[int]:
    """The argparse type of a flag such as `1,4,16`. The result is sorted, and has no repeats."""
    words = text.strip(", ").split(",")
    if len(words) > MAX_NUMBERS:
        raise argparse.ArgumentTypeError(f"write up to {MAX_NUMBERS} numbers")
    return sorted({whole_number(word, least, most) for word in words})


def add_outputs(parser: argparse.ArgumentParser) -> None:
    """Add the flags that name files for a measurement's figures and its plot."""
    about = "also write the figures to this file, as JSON (default: none)"
    parser.add_argument("--json", type=Path, metavar="FILE", help=about)
    about = "also draw a plot into this .svg, .png or .pdf file (default: none)"
    parser.add_argument("--plot", type=Path, metavar="FILE", help=about)


def check_outputs(arguments: argparse.Namespace) -> None:
    """Check the flags of `add_outputs`. Call it before long work, so that no results are lost."""
    if arguments.plot and not find_spec("matplotlib"):
        raise BenchmarkError(f"--plot needs: pip install '{DISTRIBUTION}[plot]'")
    if arguments.plot and arguments.plot.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise BenchmarkError("--plot needs a name that ends in .svg, .png or .pdf")
    for path in (arguments.json, arguments.plot):
        if path and not path.parent.is_dir():
            raise BenchmarkError(f"there is no folder {path.parent}")


def show(arguments: argparse.Namespace, data: object, parts: Iterable[output.Part]) -> None:
    """Print a command's result: `data` if the user has asked for JSON, and else `parts`."""
    if arguments.json:
        print(json.dumps(data), flush=True)
    else:
        output.write(parts)


def format_chunks(count: int, size: int) -> str:
    """An amount of chunks as text, such as `3 chunks (96 MiB)`."""
    noun = "chunk" if count == 1 else "chunks"
    return f"{count:,} {noun} ({format_size(size)})"


def format_time(seconds: float) -> str:
    """A duration as text, in the largest unit of which it has at least two."""
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
