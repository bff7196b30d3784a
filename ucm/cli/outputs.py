"""The flags `--json FILE` and `--plot FILE`."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from ucm.bench.results import BenchmarkError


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
