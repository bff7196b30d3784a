"""`ucm serve`."""

import argparse
import logging
import os

from ucm.cli.common import Commands, add_command, add_settings, settings_from
from ucm.settings import SettingError


def add_to(commands: Commands) -> None:
    about = "run a store that the engines of this host share"
    parser = add_command(commands, "serve", about, _run, json=False)
    parser.add_argument("--server", metavar="PATH", help="of the socket that engines will name")
    parser.add_argument("--group", help="whose members may use the store, besides its owner")
    about = "serve /metrics there, on 127.0.0.1 unless a host is named"
    parser.add_argument("--metrics", type=_address, metavar="[HOST:]PORT", help=about)
    add_settings(parser, "cpu_size", "disk_path", "disk_size", "remote_url")
    add_settings(parser, "max_age", "pin_size", "max_pin_time")
    add_settings(parser, "key_file", "tenant_share", "disk_writes_per_day", "config_file")


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not port.isdecimal() or not 0 < int(port) < 65536:
        raise argparse.ArgumentTypeError("write it like 9400, or 0.0.0.0:9400")
    return host.strip("[]") or "127.0.0.1", int(port)


def _run(arguments: argparse.Namespace) -> int:
    from ucm.store.server import shared

    if not (settings := settings_from(arguments)).server:
        raise SettingError("name the socket with --server PATH, or with UCM_SERVER")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    shared.serve(settings, arguments.group, arguments.metrics)
    os._exit(0)  # Without waiting for threads that hang in a mount.
