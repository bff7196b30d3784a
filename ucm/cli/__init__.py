"""The `ucm` command. Each subcommand imports what it needs, so that `--help` is quick."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence

from ucm.bench.engine import EngineError
from ucm.bench.results import BenchmarkError
from ucm.cli import bench, simulate
from ucm.settings import PARSERS, SettingError, read_settings


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except ModuleNotFoundError as error:
        print(f"ucm: this needs {error.name}; run it in vLLM's environment", file=sys.stderr)
    except (BenchmarkError, EngineError, OSError, SettingError) as error:
        print(f"ucm: {error}", file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ucm", description="A KV cache for vLLM.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "run a store that the engines of this host share"
    serve = commands.add_parser("serve", help=about, description=about)
    serve.add_argument("--server", metavar="PATH", help="of the socket that engines will name")
    serve.add_argument("--group", help="whose members may use the store, besides its owner")
    _add_settings(serve, "cpu_size", "disk_path", "disk_size", "remote_url", "config_file")
    serve.set_defaults(run=_serve)

    bench.add_to(commands)
    simulate.add_to(commands)
    return parser


def _add_settings(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        action = "append" if name == "disk_path" else "store"
        about = f"the setting {name}, or UCM_{name.upper()}"
        parser.add_argument(f"--{name.replace('_', '-')}", action=action, help=about)


def _serve(arguments: argparse.Namespace) -> int:
    from ucm.store import shared

    settings = read_settings({k: v for k, v in vars(arguments).items() if k in PARSERS})
    if not settings.server:
        raise SettingError("name the socket with --server PATH, or with UCM_SERVER")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    shared.serve(settings, arguments.group)
    os._exit(0)  # Without waiting for threads that hang in a mount.
