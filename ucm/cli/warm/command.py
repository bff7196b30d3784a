"""The flags of `ucm warm`, and its report."""

import argparse
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from ucm import output, runtime
from ucm.cli.common import PROBLEM, Commands, add_command, show, whole_number
from ucm.cli.help import DEFAULT, add_examples
from ucm.cli.warm.engine import ApiError, EngineApi
from ucm.cli.warm.prefill import Outcome, check_stored, prefill
from ucm.cli.warm.prompts import TEMPLATES, Body, Prompt, PromptReader, read_template
from ucm.output import BAD, GOOD, WARNING, Cell, Part, Styled, Table
from ucm.settings import SettingError
from ucm.store import catalog

Row = dict[str, Any]  # What the JSON output says of one file.

HEADINGS = ("FILE", "PROMPTS", "TOKENS", "STORED", "IN")
MAX_SHOWN_PROBLEMS = 5  # The text names this many problems of each file. The JSON has all.


def add_to(commands: Commands) -> None:
    about = "prefill documents or chat requests ahead of traffic; exits with 1 if one is not stored"
    parser = add_command(commands, "warm", about, _run)
    examples = {
        "Store documents that chats will have as their system message.": (
            "ucm warm --url http://localhost:8000 manual.txt faq/"
        ),
        "Store chat requests, and keep them in memory for an hour.": (
            "ucm warm --url http://localhost:8000 --pin-seconds 3600 requests.jsonl"
        ),
    }
    add_examples(parser, examples)
    about = "a document, a .json or .jsonl file of requests, or a folder of such files"
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help=about)
    about = "the engine, such as http://localhost:8000, with or without /v1"
    parser.add_argument("--url", required=True, metavar="URL", help=about)
    about = "the engine's API key (default: $VLLM_API_KEY, which other users cannot see)"
    parser.add_argument("--api-key", metavar="KEY", help=about)
    about = f"the number of requests to send at a time {DEFAULT}"
    few = partial(whole_number, most=256)
    parser.add_argument("--concurrency", type=few, default=4, metavar="N", help=about)
    about = f"the seconds that one request may take {DEFAULT}"
    parser.add_argument("--timeout", type=whole_number, default=600, metavar="SECONDS", help=about)
    about = "the files' encoding, such as cp1252 (default: UTF-8 or UTF-16)"
    parser.add_argument("--encoding", type=_encoding, metavar="NAME", help=about)

    group = parser.add_argument_group("where a document stands in the requests that will follow")
    place = group.add_mutually_exclusive_group()
    about = (
        "at the start of the system message, of the user's first message, or of a completion's "
        "prompt. With this flag, JSON files are documents too (default: system)"
    )
    place.add_argument("--as", dest="place", choices=TEMPLATES, help=about)
    about = "a JSON request like yours, with {document} in the document's place (default: --as)"
    place.add_argument("--template", type=Path, metavar="FILE", help=about)

    fields = parser.add_argument_group("fields for the requests that do not have their own")
    about = "the model or the adapter (default: the first that the engine serves)"
    fields.add_argument("--model", metavar="NAME", help=about)
    about = "the cache_salt that the later requests will have (default: none)"
    fields.add_argument("--salt", "--cache-salt", metavar="SALT", help=about)
    about = "a label that the later requests will have; may be repeated (default: none)"
    fields.add_argument("--label", action="append", metavar="LABEL", help=about)
    about = "keep the prompts in memory for so many seconds, within pin_size (default: no pin)"
    seconds = partial(whole_number, least=0, most=10**9)
    fields.add_argument("--pin-seconds", type=seconds, metavar="SECONDS", help=about)


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r} is no encoding of text") from None
    return name


def _run(arguments: argparse.Namespace) -> int:
    api_key = arguments.api_key or os.environ.get("VLLM_API_KEY", "")
    engine = EngineApi(arguments.url, api_key, arguments.timeout)
    defaults = _default_fields(arguments, engine)
    template = TEMPLATES.get(arguments.place)
    if arguments.template:
        template = read_template(arguments.template)
    reader = PromptReader(template, arguments.encoding)
    reader.read_all(arguments.files)

    sent = _prefill_all(engine, reader.prompts, defaults, arguments.concurrency)
    outcomes = list(output.progress(sent, "Prefilling", len(reader.prompts)))
    try:
        check_stored(engine, defaults["model"], outcomes)
    except ApiError as error:
        for outcome in outcomes:
            outcome.problem = outcome.problem or f"it could not be checked: {error}"

    by_file = groupby(outcomes, lambda outcome: outcome.prompt.file)
    rows = [_add_up(file, list(group)) for file, group in by_file]
    rows += [_add_up(file, []) | {"problems": [cause]} for file, cause in reader.failures.items()]
    warnings = list(dict.fromkeys(outcome.warning for outcome in outcomes if outcome.warning))
    show(arguments, {"files": rows, "warnings": warnings}, _describe(rows, warnings))
    return PROBLEM if any(row["problems"] for row in rows) else 0


def _default_fields(arguments: argparse.Namespace, engine: EngineApi) -> Body:
    """The fields that the flags give. This is also the first test of the URL and the key."""
    if arguments.salt == "":  # Most likely the user has passed a shell variable that is not set.
        raise SettingError("--salt is empty")
    params: Body = {}
    if arguments.label:
        try:
            for label in arguments.label:
                catalog.request_label(label)
        except ValueError as error:
            raise SettingError(f"--label: {error}") from None
        params["label"] = arguments.label
    if arguments.pin_seconds:
        params["pin_seconds"] = arguments.pin_seconds

    models = engine.list_models()
    if arguments.model and arguments.model not in models:
        raise SettingError(f"--model: the engine serves only {', '.join(models):.500}")
    fields = {"model": arguments.model or models[0], "kv_transfer_params": params}
    if arguments.salt:
        fields["cache_salt"] = arguments.salt
    return fields


def _prefill_all(
    engine: EngineApi, prompts: Sequence[Prompt], defaults: Body, concurrency: int
) -> Iterator[Outcome]:
    """Yield the outcomes in order. Unlike an executor's, these threads do not hold up Ctrl-C."""
    running: deque[Future[Outcome]] = deque()
    for prompt in prompts:
        if len(running) == concurrency:
            yield running.popleft().result()
        running.append(runtime.spawn(partial(prefill, engine, prompt, defaults)))
    for future in running:
        yield future.result()


def _add_up(file: str, outcomes: list[Outcome]) -> Row:
    stored = [outcome for outcome in outcomes if not outcome.problem]
    return {
        "file": file,
        "prompts": len(outcomes),
        "stored_prompts": len(stored),
        "tokens": sum(outcome.tokens for outcome in outcomes),
        "stored_tokens": sum(outcome.receipt.tokens for outcome in stored),
        "tier": max(outcome.tier for outcome in stored).label if stored else None,
        "problems": [
            ": ".join(filter(None, [outcome.prompt.place, outcome.problem]))
            for outcome in outcomes
            if outcome.problem
        ],
    }


def _describe(rows: list[Row], warnings: list[str]) -> Iterator[Part]:
    cells: list[list[Cell]] = []
    for row in rows:
        stored = Styled(f"{row['stored_tokens']:,}", BAD if row["problems"] else GOOD)
        counts = [f"{row['prompts']:,}", f"{row['tokens']:,}"]
        cells.append([row["file"], *counts, stored, row["tier"] or "-"])
    yield Table(cells, HEADINGS, right=range(1, 4))
    yield ""
    for row in rows:
        for problem in row["problems"][:MAX_SHOWN_PROBLEMS]:
            yield Styled(f"{row['file']}: {problem}", BAD)
        hidden = len(row["problems"]) - MAX_SHOWN_PROBLEMS
        if hidden > 0:
            yield Styled(f"{row['file']}: and {hidden:,} more, which --json lists", BAD)
    for warning in warnings:
        yield Styled(f"Note: {warning}.", WARNING)

    def total(name: str) -> str:
        return f"{sum(row[name] for row in rows):,}"

    yield (
        f"Stored: {total('stored_prompts')} of {total('prompts')} prompts, "
        f"with {total('stored_tokens')} tokens that later requests can hit."
    )
