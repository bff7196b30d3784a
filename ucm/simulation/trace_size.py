"""The limits of a trace's size, and a quick pass that refuses a trace past them.

A small gzipped file can hold billions of ids. This pass counts them without making an object of
each, so it needs little time, and memory for only one line.
"""

from collections.abc import Callable
from typing import NamedTuple, TextIO

import msgspec

MAX_LINE = 1 << 24  # The characters of one line.
# The next four are for a whole trace.
MAX_CHARACTERS = 1 << 32
MAX_LINES = 10_000_000  # Blank lines count too.
MAX_IDS = 50_000_000  # In `hash_ids` and `reply_ids`.
MAX_TAILS = 50_000_000  # In `tails` and `passed`.

BATCH_CHARACTERS = 1 << 16  # About so much text is counted at a time.

_ABSENT = msgspec.Raw()
_EMPTY = msgspec.Raw(b"[]")


class Counts(NamedTuple):
    ids: int
    tails: int


class _Lists(msgspec.Struct, gc=False):
    """The lists of one request, each as its JSON text."""

    hash_ids: msgspec.Raw
    reply_ids: msgspec.Raw = _ABSENT
    tails: msgspec.Raw = _ABSENT
    passed: msgspec.Raw = _ABSENT


_DECODER = msgspec.json.Decoder(_Lists)


def check_size(file: TextIO, start: str, count_line: Callable[[int, str], Counts]) -> int:
    """Returns the number of lines. Raises ValueError as soon as the trace has passed a limit.

    `start` is the first batch, which has been read from the file already.

    `count_line` parses a line in full, given its number and its text. It is for the lines that the
    quick count cannot read. It raises ValueError for a bad line, and counts any other.
    """
    characters = lines = ids = tails = 0
    batch = start
    while batch:
        first_line = lines + 1
        batch = _complete_last_line(batch, file, first_line)
        characters += len(batch)
        lines += batch.count("\n")
        if not batch.endswith("\n"):
            lines += 1
        try:
            counts = [_count_quickly(batch)]
        except (msgspec.DecodeError, RecursionError):
            numbered = enumerate(batch.split("\n"), first_line)
            counts = [count_line(number, text) for number, text in numbered if text.strip()]
        ids += sum(each.ids for each in counts)
        tails += sum(each.tails for each in counts)
        for count, limit, what in (
            (characters, MAX_CHARACTERS, "characters"),
            (lines, MAX_LINES, "lines"),
            (ids, MAX_IDS, "ids in hash_ids and reply_ids"),
            (tails, MAX_TAILS, "entries in tails and passed"),
        ):
            if count > limit:
                cause = f"has more than the {limit:,} {what} that a trace may have"
                raise ValueError(f"by line {lines:,}, {cause}")
        batch = file.read(BATCH_CHARACTERS)
    return lines


def _complete_last_line(batch: str, file: TextIO, first_line: int) -> str:
    """Only the last line of a batch can be too long, because a batch is shorter than the limit."""
    batch += file.readline(MAX_LINE)
    last_line_start = batch.rfind("\n", 0, -1) + 1
    if len(batch) - last_line_start >= MAX_LINE:
        number = first_line + batch.count("\n", 0, last_line_start)
        raise ValueError(f"line {number}: it is longer than {MAX_LINE:,} characters")
    return batch


def _count_quickly(batch: str) -> Counts:
    try:
        requests = _DECODER.decode_lines(batch)
    except msgspec.DecodeError:  # Python writes these two words, although JSON has neither.
        requests = _DECODER.decode_lines(batch.replace("NaN", "0").replace("Infinity", "0"))
    ids = [each.hash_ids for each in requests]
    ids += [each.reply_ids for each in requests if each.reply_ids]
    tails = [each.tails for each in requests if each.tails]
    tails += [each.passed for each in requests if each.passed]
    return Counts(_count_numbers(ids), _count_numbers(tails) // 2)  # A tail is two numbers.


def _count_numbers(lists: list[msgspec.Raw]) -> int:
    """Each list that is not empty has one number more than it has commas."""
    return b"".join(lists).count(b",") + len(lists) - lists.count(_EMPTY)
