"""What `--help` shows: a command's examples, and the text of the flags that stand for settings.

Every command has an example. Every flag that takes a value names its unit in its text or its
placeholder, and its text ends with `(default: ...)`. tests/test_help.py holds all parsers to that.
"""

import argparse
import textwrap
from collections.abc import Mapping

DESCRIPTION_COLUMNS = 78
DEFAULT = "(default: %(default)s)"  # argparse fills in the flag's default.

# For each setting that a command takes as a flag: the value's placeholder, its meaning, and its
# default. argparse reads a single percent sign as a placeholder, so these double it.
SETTING_FLAGS = {
    "cpu_size": (
        "SIZE",
        "the memory tier's size, such as 64GiB",
        "10%% of the memory allowed, up to 32GiB",
    ),
    "disk_path": (
        "FOLDER",
        "the disk tier's folder; repeat the flag for several drives",
        "~/.cache/ucm",
    ),
    "disk_size": (
        "SIZE",
        "the disk tier's quota for all its folders, such as 2TB; 0 turns the tier off",
        "10%% of the disk, up to half of its free space and 1TiB",
    ),
    "disk_writes_per_day": (
        "SIZE",
        "the most that the disk tier writes in a day, such as 4TB",
        "no limit",
    ),
    "compression": (
        "MODE",
        "on, off, or auto, which compresses chunks for a tier that is slow enough to gain by it",
        "auto",
    ),
    "remote_url": ("URL", "the remote tier, such as valkey://host:6379 or s3://bucket", "none"),
    "peer_directory": (
        "URL",
        "the Valkey server in which stores find each other's chunks, such as valkey://host:6379",
        "none",
    ),
    "peer_address": ("IP", "the address on which this store serves its peers", "none"),
    "max_age": ("TIME", "how long a chunk is kept after it was saved, such as 7d", "no limit"),
    "pin_size": ("SIZE", "the memory that requests may pin, such as 4GiB", "0"),
    "max_pin_time": ("TIME", "the longest that one request pins for, such as 30min", "1h"),
    "key_file": ("FILE", "the keys with which chunks are encrypted outside memory", "none"),
    "tenant_share": (
        "SHARE",
        "the part of a full tier past which a tenant is evicted first, such as 25%%",
        "no limit",
    ),
    "server": ("SOCKET", "the path of the socket of a `ucm serve`", "none"),
    "config_file": ("FILE", "a YAML or JSON file of settings, over which flags win", "none"),
}


def add_examples(parser: argparse.ArgumentParser, examples: Mapping[str, str]) -> None:
    """End the parser's help with `examples`, which map a sentence to the command that it explains.

    Call it once the parser has its description.
    """
    lines = ["examples:"]
    for purpose, command in examples.items():
        lines += [f"  # {purpose}", f"  {command}", ""]
    if parser.epilog:
        lines.append(textwrap.fill(parser.epilog, DESCRIPTION_COLUMNS))
    parser.epilog = "\n".join(lines).rstrip()
    # This formatter keeps the examples' lines, but it does not wrap the description either.
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.description = textwrap.fill(parser.description or "", DESCRIPTION_COLUMNS)
