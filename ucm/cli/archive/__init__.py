"""`ucm export` and `ucm import`, which copy a cache, or a part of it, through an archive."""

from ucm.cli.archive import exporting, importing
from ucm.cli.common import Commands


def add_to(commands: Commands) -> None:
    exporting.add_to(commands)
    importing.add_to(commands)
