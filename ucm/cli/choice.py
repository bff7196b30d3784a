"""The flags with which `ucm ls`, `clear`, `export` and `import` choose among chunks."""

import argparse
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ucm.settings import SettingError, parse_generation, parse_time
from ucm.store import catalog
from ucm.store.catalog import ChunkFilter

T = TypeVar("T")

# Each flag's spellings, the placeholder for its value, and its meaning.
FLAGS = [
    (["--model"], "NAME", "only this model, as `ucm ls` names it"),
    (["--namespace"], "NAME", "only this namespace; '' for the chunks without one"),
    (["--salt", "--cache-salt"], "SALT", "only the tenant with this cache_salt"),
    (["--label"], "LABEL", "only the chunks of the requests that had this label"),
    (["--generation"], "NAME", "only this generation, as `ucm ls` names it; '' for none"),
    (["--older-than"], "TIME", "only the chunks that were saved longer ago than this, such as 7d"),
]


class _Once(argparse.Action):
    """Refuses a second value. argparse would drop the first, whose chunks would then stay."""

    def __call__(
        self, parser: argparse.ArgumentParser, arguments: argparse.Namespace, value: Any, *_: Any
    ) -> None:
        if getattr(arguments, self.dest) is not None:
            raise argparse.ArgumentError(self, "give it once, and run the command for each value")
        setattr(arguments, self.dest, value)


def add_choice_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `choice_from` reads."""
    group = parser.add_argument_group("filters, of which a chunk must match all that are given")
    for spellings, placeholder, meaning in FLAGS:
        about = f"{meaning} (default: any)"
        group.add_argument(*spellings, action=_Once, metavar=placeholder, help=about)


def choice_from(arguments: argparse.Namespace) -> ChunkFilter:
    """The choice of the chunks that fit every flag that was given."""
    if arguments.salt == "":  # Most likely the user has passed a shell variable that is not set.
        raise SettingError("--salt is empty")
    return ChunkFilter(
        model=_read("--model", arguments.model, catalog.label),
        namespace=_read("--namespace", arguments.namespace, catalog.label),
        salt=_read("--salt", arguments.salt, catalog.salt_label),
        before_ns=_read("--older-than", arguments.older_than, _time_ago_ns),
        generation=_read("--generation", arguments.generation, _generation),
        request_label=_read("--label", arguments.label, catalog.request_label),
    )


def describe_no_match(arguments: argparse.Namespace, place: object) -> str:
    """Say that `place` has no chunk that fits the flags. A salt or a label is never repeated."""
    flags = [spellings[0] for spellings, _, _ in FLAGS]
    given = [flag for flag in flags if getattr(arguments, flag[2:].replace("-", "_")) is not None]
    if not given:
        return f"No chunks in {place}."
    return f"No chunk in {place} matches {' and '.join(given)}."


def _read(flag: str, text: str | None, parse: Callable[[str], T]) -> T | None:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise SettingError(f"{flag}: {error}") from None


def _time_ago_ns(text: str) -> int:
    return time.time_ns() - int(parse_time(text) * 1e9)


def _generation(text: str) -> str:
    return parse_generation(text) if text else ""
