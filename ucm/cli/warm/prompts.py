"""Reads the files of `ucm warm`, and makes request bodies of them.

A *document* is a text with which later prompts will begin. A *template* is a request that shows
where in those prompts the document stands.
"""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ucm.settings import SettingError, format_size

Body = dict[str, Any]  # A request to /v1/chat/completions or to /v1/completions.

MAX_BYTES = 512 << 20  # All files together may have this size.
MAX_PROMPTS = 100_000
PLACEHOLDER = "{document}"
REQUEST_SUFFIXES = (".json", ".jsonl", ".ndjson")
QUESTION = {"role": "user", "content": "?"}  # Chat templates insist on a message from the user.

# These are the templates that --as names.
TEMPLATES: dict[str, Body] = {
    "system": {"messages": [{"role": "system", "content": PLACEHOLDER}, QUESTION]},
    "user": {"messages": [{"role": "user", "content": PLACEHOLDER}]},
    "prompt": {"prompt": PLACEHOLDER},
}

_SPACE = re.compile(r"\s*")
_NO_REQUEST = 'it has neither "messages" nor "prompt". If the file is a document, add --as system'


class Prompt(NamedTuple):
    """One request to prefill."""

    file: str
    place: str  # Where it is in a file of requests, such as "line 3". Empty for a document.
    body: Body
    # The same request, but going on differently where later requests will. What the two have in
    # common is the part to store. With None, that is the whole prompt.
    variant: Body | None = None


class PromptReader:
    """Reads files within the limits. Without a `template`, a file's name tells what it holds."""

    def __init__(self, template: Body | None, encoding: str | None) -> None:
        self.prompts: list[Prompt] = []
        self.failures: dict[str, str] = {}  # This has the cause for each file that was left out.
        self._template = template
        self._encoding = encoding
        self._bytes_left = MAX_BYTES

    def read_all(self, paths: Sequence[Path]) -> None:
        """Read these files, and those in these folders. A file that is named twice counts once."""
        for path in dict.fromkeys(file for named in paths for file in _files_in(named)):
            try:
                self.prompts += self._read(path)
            except SettingError:
                raise
            except OSError as error:
                self.failures[str(path)] = error.strerror or str(error)
            except ValueError as error:
                self.failures[str(path)] = str(error)

    def _read(self, path: Path) -> list[Prompt]:
        if path.is_dir():
            raise ValueError("the folder has no files")
        with path.open("rb") as file:
            data = file.read(self._bytes_left + 1)
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise SettingError(f"{path}: the files have over {format_size(MAX_BYTES)} together")
        text = _decode(data, self._encoding)
        if self._template or path.suffix.lower() not in REQUEST_SUFFIXES:
            found = iter([_from_document(str(path), text, self._template or TEMPLATES["system"])])
        else:
            found = _from_requests(str(path), text)
        prompts = []
        for prompt in found:
            prompts.append(prompt)
            if len(self.prompts) + len(prompts) > MAX_PROMPTS:
                raise SettingError(f"{path}: the files have over {MAX_PROMPTS:,} prompts together")
        if not prompts:
            raise ValueError("it holds no request")
        return prompts


def read_template(path: Path) -> Body:
    """Read the file of --template, which holds one request with the placeholder in its text."""
    try:
        with path.open("rb") as file:
            text = _decode(file.read(MAX_BYTES), None)
        bodies = [prompt.body for prompt in _from_requests(str(path), text)]
        if len(bodies) != 1 or json.dumps(bodies[0]).count(PLACEHOLDER) != 1:
            raise ValueError(f"it must hold one request, with {PLACEHOLDER} once in its text")
    except (OSError, ValueError) as error:
        raise SettingError(f"--template {path}: {error}") from None
    return bodies[0]


def _files_in(path: Path) -> list[Path]:
    """Hidden files and folders are left out. A folder without any other stands for itself."""
    found = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    return found or [path]


def _decode(data: bytes, encoding: str | None) -> str:
    """Return a file's text without a byte-order mark, and with a line feed at each line's end."""
    if data.startswith((b"%PDF-", b"PK\x03\x04", b"\x1f\x8b")):
        raise ValueError("it is no text file; give the text that your requests will hold")
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeError as error:
        raise ValueError(f"{error}; name its encoding, as with --encoding cp1252") from None
    if "\0" in text:
        raise ValueError("it is no text file; give the text that your requests will hold")
    if not text.strip():
        raise ValueError("it is empty")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _from_document(file: str, text: str, template: Body) -> Prompt:
    # The variant goes on within the last word, so it does not matter how a request ends the text.
    return Prompt(file, "", _fill(template, text), _fill(template, text.rstrip() + "~"))


def _fill(template: Body, document: str) -> Body:
    escaped = json.dumps(document)[1:-1]
    body: Body = json.loads(json.dumps(template).replace(PLACEHOLDER, escaped))
    return body


def _requests_in(text: str) -> Iterator[tuple[str, object]]:
    """Yield each request's place and value. They may follow each other, or stand in a list."""
    decoder = json.JSONDecoder()
    line = 1
    start = 0
    end = 0
    while True:
        space = _SPACE.match(text, end)
        assert space
        line += text.count("\n", start, space.end())
        start = space.end()
        if start == len(text):
            return
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno} is no JSON: {error.msg}") from None
        except RecursionError:
            raise ValueError(f"line {line}: its lists and objects are nested too deeply") from None
        match value:
            case [{"role": _}, *_]:
                yield f"line {line}", {"messages": value}
            case list():
                for number, request in enumerate(value, 1):
                    yield f"request {number} of the list in line {line}", request
            case _:
                yield f"line {line}", value


def _from_requests(file: str, text: str) -> Iterator[Prompt]:
    for place, request in _requests_in(text):
        # OpenAI's batch files wrap each request.
        body = request.get("body", request) if isinstance(request, dict) else request
        match body:
            case dict({"prompt": [str() | list(), *_] as batch}):
                for number, prompt in enumerate(batch, 1):
                    yield _from_body(file, f"prompt {number} in {place}", body | {"prompt": prompt})
            case dict():
                yield _from_body(file, place, body)
            case _:
                raise ValueError(f"{place}: {_NO_REQUEST}")


def _from_body(file: str, place: str, request: Body) -> Prompt:
    match request:
        case {"messages": [*earlier, {"role": "system" | "developer"} as last]}:
            # This is the start of a chat, after which each user will ask something else.
            body = request | {"messages": [*earlier, last, QUESTION]}
            variant = request | {"messages": [*earlier, last, QUESTION | {"content": "Why"}]}
            return Prompt(file, place, body, variant)
        case {"messages": [dict(), *_]} | {"prompt": str() | [int(), *_]}:
            return Prompt(file, place, request)
        case {"prompt": _}:
            raise ValueError(f'{place}: its "prompt" is neither a text nor a list of token ids')
    raise ValueError(f"{place}: {_NO_REQUEST}")
