"""`ucm serve`: runs a shared store, which outlives the engines that use it."""

import argparse
import os
import sys

from ucm.cli.common import Commands, add_command, add_settings, settings_from
from ucm.cli.help import add_examples
from ucm.settings import SettingError
from ucm.terminal import log_to_stderr

# This program waits for SIGTERM. It needs a handler for that, because the first process of a
# container ignores every signal for which it has none.
_IDLE = "import signal as s; s.signal(s.SIGTERM, lambda *_: None); s.pause()"


def add_to(commands: Commands) -> None:
    about = "run a store that the engines of this host share"
    parser = add_command(commands, "serve", about, _run, json=False)
    examples = {
        "Run a store.": "ucm serve --server /run/ucm.sock --cpu-size 64GiB --disk-path /mnt/ucm",
        "Upgrade it without losing its memory.": "ucm serve --server /run/ucm.sock --take-over",
    }
    add_examples(parser, examples)
    about = "the path of the socket that engines name in their `server` (default: $UCM_SERVER)"
    parser.add_argument("--server", metavar="SOCKET", help=about)
    about = "the Unix group whose members may use the store too (default: only this user may)"
    parser.add_argument("--group", metavar="NAME", help=about)
    about = (
        "serve /metrics, /healthz and /readyz there, on 127.0.0.1 unless a host is named "
        "(default: they are not served)"
    )
    parser.add_argument("--metrics", type=_address, metavar="[HOST:]PORT", help=about)
    about = "replace a store that runs there, and keep its pool"
    parser.add_argument("--take-over", action="store_true", help=about)
    about = (
        "once another has taken over, idle until SIGTERM, so that no supervisor restarts this one"
    )
    parser.add_argument("--linger", action="store_true", help=about)
    add_settings(parser, "cpu_size", "disk_path", "disk_size", "remote_url", "compression")
    add_settings(parser, "peer_directory", "peer_address")
    add_settings(parser, "max_age", "pin_size", "max_pin_time")
    add_settings(parser, "key_file", "tenant_share", "disk_writes_per_day", "config_file")


def _address(text: str) -> tuple[str, int]:
    """The argparse type of --metrics."""
    host, _, port = text.rpartition(":")
    if not port.isdecimal() or not 0 < int(port) < 65536:
        raise argparse.ArgumentTypeError("write it like 9400, or 0.0.0.0:9400")
    return host.strip("[]") or "127.0.0.1", int(port)


def _run(arguments: argparse.Namespace) -> int:
    from ucm.store.server import shared

    settings = settings_from(arguments)
    if not settings.server:
        raise SettingError("name the socket with --server PATH, or with UCM_SERVER")
    log_to_stderr("%(asctime)s %(levelname)s %(message)s")
    replaced = shared.serve(settings, arguments.group, arguments.metrics, arguments.take_over)
    if replaced and arguments.linger:
        # To idle in a new program frees this one's threads and files.
        os.execv(sys.executable, [sys.executable, "-I", "-c", _IDLE])
    os._exit(0)  # A normal exit would wait for threads that hang in a mount.
