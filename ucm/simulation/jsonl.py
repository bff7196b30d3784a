"""Reads a trace of requests, in Mooncake's JSONL format. docs/traces.md describes it."""

import json
import math
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple, TextIO

from ucm.simulation.block_size import MAX_BLOCK_TOKENS, fits, infer
from ucm.simulation.requests import Tail, Trace, TraceRequest, chain_keys
from ucm.simulation.trace_size import Counts, check_size

MAX_TOKENS = 1 << 40

_NO_OBJECT = "each line must be one request, as a JSON object"


class _Line(NamedTuple):
    """A request whose `blocks` are all its `hash_ids`, since their size may not be known yet."""

    number: int
    request: TraceRequest
    reply_ids: list[int]
    block_tokens: int  # Only a line that UCM has recorded tells this. It is 0 in any other.
    block_bytes: int


def read_lines(passes: Iterator[TextIO], first: TextIO, start: str, size: int | None) -> Trace:
    """Read a trace in two passes. Raises ValueError for a bad one.

    The `first` pass only counts, so that a trace past the limits is refused before it takes memory.
    `start` has been read from it already. `size` is the tokens of a block, if the user gave that.
    """
    line_count = check_size(first, start, _count_lists)
    return _assemble(list(_lines(next(passes), line_count)), size)


def _lines(file: TextIO, line_count: int) -> Iterator[_Line]:
    """Reads only the lines that were counted, because an engine may still be adding others."""
    for number, text in enumerate(islice(file, line_count), 1):
        if text.strip():
            yield _read_line(number, text)


def _count_lists(number: int, text: str) -> Counts:
    line = _read_line(number, text)
    request = line.request
    ids = len(request.blocks) + len(line.reply_ids)
    return Counts(ids, tails=len(request.tails) + len(request.passed))


def _read_line(number: int, text: str) -> _Line:
    try:
        return _parse(number, json.loads(text))
    except json.JSONDecodeError:
        raise ValueError(f"line {number}: {_NO_OBJECT}") from None
    except RecursionError:
        raise ValueError(f"line {number}: its lists and objects are nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"line {number}: {error}") from None


def _parse(number: int, fields: Any) -> _Line:
    if not isinstance(fields, dict):
        raise ValueError(_NO_OBJECT)

    def optional(name: str, most: int = MAX_TOKENS) -> int:
        return _count(name, fields.get(name) or 0, most)

    ids = _ids("hash_ids", fields.get("hash_ids"))
    tokens = _count("input_length", fields.get("input_length"))
    request = TraceRequest(ids, tokens, optional("output_length"), time=_seconds(fields))
    size = optional("block_tokens", MAX_BLOCK_TOKENS)
    if not size:
        return _Line(number, request, [], 0, 0)
    if "device_tokens" in fields:  # vLLM computes a prompt's last token in any case.
        request = request._replace(asked=range(optional("device_tokens"), tokens - 1))
    request = request._replace(
        tails=_tails("tails", fields.get("tails", [])),
        passed=_tails("passed", fields.get("passed", [])),
        time=optional("timestamp", sys.maxsize) / 1000,
    )
    reply_ids = _ids("reply_ids", fields.get("reply_ids", []))
    return _Line(number, request, reply_ids, size, optional("block_bytes"))


def _seconds(fields: dict[str, Any]) -> float | None:
    """None if the line has no timestamp that is a number of milliseconds."""
    try:
        milliseconds = float(fields["timestamp"])
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    return milliseconds / 1000 if math.isfinite(milliseconds) else None


def _ids(name: str, values: Any) -> list[int]:
    if not isinstance(values, list):
        raise ValueError(f"{name} must be a list")
    return [each if type(each) is int else _whole(f"each of {name}", each) for each in values]


def _tails(name: str, values: Any) -> list[Tail]:
    if not isinstance(values, list) or any(len(_ids(f"each of {name}", v)) != 2 for v in values):
        raise ValueError(f"{name} must be a list of pairs, each a token and an id")
    return [Tail(_count(name, stop), _whole(name, key)) for stop, key in values]


def _whole(name: str, value: Any) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).strip()
    if not text.removeprefix("-").isdecimal():
        raise ValueError(f"{name} must be a whole number, not {value!r:.40}")
    return int(text)


def _count(name: str, value: Any, most: int = MAX_TOKENS) -> int:
    count = _whole(name, value)
    if not 0 <= count <= most:
        raise ValueError(f"{name} must be a whole number from 0 to {most:,}, not {value!r:.40}")
    return count


def _assemble(lines: list[_Line], given: int | None) -> Trace:
    if not any(line.request.wanted for line in lines):
        raise ValueError("from its first line to its last, holds no request with a prompt")
    size = given or max(line.block_tokens for line in lines)
    size = size or infer([(e.number, e.request.tokens, len(e.request.blocks)) for e in lines])
    for number, request, _, own, *_ in lines:
        if own not in (0, size):
            raise ValueError(f"line {number}: its block_tokens is {own}, and not {size}")
        if not fits(size, request.tokens, len(request.blocks)):
            cause = f"hash_ids must have one id for each {size} of input_length"
            raise ValueError(f"line {number}: {cause}")
    for line in lines:
        blocks = line.request.blocks
        blocks[:] = chain_keys([*blocks[: line.request.tokens // size], *line.reply_ids])
    requests = [line.request for line in lines]
    if any(request.time is None for request in requests):
        requests = [request._replace(time=None) for request in requests]
    # UCM records a request when it ends. What it can hit is settled when it comes.
    requests.sort(key=lambda request: request.time or 0)
    return Trace(requests, size, max(line.block_bytes for line in lines))
