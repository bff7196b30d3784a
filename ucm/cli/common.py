"""Flags and output that several subcommands share."""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from ucm import typed_paths
from ucm.bench.results import BenchmarkError, say
from ucm.settings import PARSERS, Settings, read_settings
from ucm.terminal import printable

T = TypeVar("T")
Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

PROBLEM, FAILED = 1, 2  # Exit codes.
PROGRESS_SECONDS = 2.0
MAX_NUMBERS = 64  # In one flag.


def add_command(
    commands: Commands,
    name: str,
    about: str,
    run: Callable[[argparse.Namespace], int],
    json: bool = True,
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=about, description=about)
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.set_defaults(run=run)
    return parser


def add_settings(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        is_list = name == "disk_path"
        options: dict[str, Any] = {"action": "extend", "type": folders} if is_list else {}
        about = f"the setting {name}, or UCM_{name.upper()}"
        parser.add_argument(f"--{name.replace('_', '-')}", help=about, **options)


def folders(text: str) -> list[str]:
    try:
        return typed_paths.folders(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def settings_from(arguments: argparse.Namespace) -> Settings:
    return read_settings({k: v for k, v in vars(arguments).items() if k in PARSERS})


def whole_number(text: str, least: int = 1, most: int = 1 << 20) -> int:
    if not text.strip().isdecimal() or len(text) > 40 or not least <= int(text) <= most:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
    return int(text)


def whole_numbers(text: str, least: int, most: int) -> list[int]:
    if len(words := text.strip(", ").split(",")) > MAX_NUMBERS:
        raise argparse.ArgumentTypeError(f"write up to {MAX_NUMBERS} numbers")
    return sorted({whole_number(word, least, most) for word in words})


def add_outputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="to write the figures to")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="such as plot.svg")


def check_outputs(arguments: argparse.Namespace) -> None:
    """Before the long work, so that its results are not lost."""
    if arguments.plot and not find_spec("matplotlib"):
        raise BenchmarkError("--plot needs: pip install 'unified-cache-manager[plot]'")
    if arguments.plot and arguments.plot.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise BenchmarkError("--plot needs a name that ends in .svg, .png or .pdf")
    for path in filter(None, (arguments.json, arguments.plot)):
        if not path.parent.is_dir():
            raise BenchmarkError(f"there is no folder {path.parent}")


def show(arguments: argparse.Namespace, data: object, lines: Iterable[str]) -> None:
    """Names come from users and files, so a terminal gets none of their control characters."""
    text = json.dumps(data) if arguments.json else "\n".join(map(printable, lines))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def progress(items: Iterable[T], what: str) -> Iterator[T]:
    told = time.monotonic()
    for count, item in enumerate(items):
        if time.monotonic() - told > PROGRESS_SECONDS:
            told = time.monotonic()
            say(f"{count:,} {what}")
        yield item


def format_time(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
