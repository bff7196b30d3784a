"""The flags with which `ucm ls` and `ucm clear` choose among the stored chunks."""

import argparse
import time

from ucm.settings import SettingError, parse_generation, parse_time
from ucm.store import catalog
from ucm.store.catalog import ChunkFilter


def add_choice_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `choice_from` reads."""
    about = "only this model, as `ucm ls` names it"
    parser.add_argument("--model", type=catalog.label, help=about)
    about = "only this namespace; '' for the chunks without one"
    parser.add_argument("--namespace", type=catalog.label, help=about)
    parser.add_argument("--salt", "--cache-salt", help="only the tenant with this cache_salt")
    about = "only this generation, as `ucm ls` names it; '' for the chunks without one"
    parser.add_argument("--generation", help=about)
    about = "only the chunks that were saved longer ago than this, such as 7d"
    parser.add_argument("--older-than", metavar="TIME", help=about)


def choice_from(arguments: argparse.Namespace) -> ChunkFilter:
    """The choice of the chunks that fit every flag that was given."""
    before_ns = None
    if arguments.older_than is not None:
        try:
            before_ns = time.time_ns() - int(parse_time(arguments.older_than) * 1e9)
        except ValueError as error:
            raise SettingError(f"--older-than: {error}") from None

    if arguments.salt == "":  # Most likely the user has passed a shell variable that is not set.
        raise SettingError("--salt is empty")
    salt = catalog.salt_label(arguments.salt) if arguments.salt else None

    generation = arguments.generation
    if generation:
        try:
            generation = parse_generation(generation)
        except ValueError as error:
            raise SettingError(f"--generation: {error}") from None
    return ChunkFilter(arguments.model, arguments.namespace, salt, before_ns, generation)
