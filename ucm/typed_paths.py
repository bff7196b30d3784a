"""Paths as people type them into a variable or a flag, where no shell or parser has read them.

Any text is a valid name for a folder, so a list or a word like `off` would quietly become one.
"""

import json
import os
import re
from pathlib import Path

SWITCH = re.compile(
    r"true|false|on|off|yes|no|none|null|nil|0|1|auto|default|(en|dis)abled?", re.IGNORECASE
)

_QUOTED = re.compile(r"""(["'])((?:(?!\1).)*)\1""", re.DOTALL)
_NEXT_PATH = re.compile(r"[,:;\s]+(?=/|~/)")  # In `/a,/b`, `/a:/b` or `/a /b`.
_SEPARATOR = re.compile(r"[,:;\n]|\s/")
_FOR_A_SHELL = re.compile(r"""\$[\w{(]|[*?{}"`]|\s#|^['\[(]|^%\w+%""")


def _unquoted(text: str) -> str:
    """Docker's --env-file, for one, leaves the quotes around a value."""
    match = _QUOTED.fullmatch(text := text.strip())
    return match[2].strip() if match else text


def holds_chunks(folder: str) -> bool:
    return any(Path(os.path.expanduser(folder)).glob("v1*/*/*.ucm"))


def folders(text: str) -> list[str]:
    """The folders that `text` names. One that holds chunks is taken at its word."""
    try:
        named, refusal = _folders(_unquoted(text)), None
    except ValueError as error:
        named, refusal = [], error
    if named != [text] and holds_chunks(text):
        return [text]
    if refusal:
        raise refusal
    return named


def _folders(text: str) -> list[str]:
    if text[:1] + text[-1:] in ("[]", "()"):
        return _listed(text[1:-1])
    named = _NEXT_PATH.split(text) if text.startswith(("/", "~")) else [text]
    for folder in named:
        literally = f"write {json.dumps([folder], ensure_ascii=False)}"
        _refuse_if_no_name(folder, literally)
        if _SEPARATOR.search(_part_to_make(folder)):
            raise ValueError(
                f'{text!r:.80} may be a list; write one like ["/mnt/a", "/mnt/b"]. '
                f"If that is its name, {literally}"
            )
    return named


def _listed(items: str) -> list[str]:
    """A list in JSON, YAML or Python. An item in quotes is a name, whatever it holds."""
    import yaml

    try:
        root = yaml.compose(f"[{items}]".replace("\t", " "), yaml.SafeLoader)
        nodes = root.value if isinstance(root, yaml.SequenceNode) else None
    except (yaml.YAMLError, RecursionError):
        nodes = None
    if not nodes or not all(isinstance(node, yaml.ScalarNode) for node in nodes):
        raise ValueError('cannot read that list; write it like ["/mnt/a", "/mnt/b"]')
    # JSON writes an emoji as two escapes, which YAML leaves apart.
    names = [node.value.encode("utf-16", "surrogatepass").decode("utf-16") for node in nodes]
    pairs = zip(nodes, names, strict=True)
    return [each for node, name in pairs for each in ([name] if node.style else _folders(name))]


def _refuse_if_no_name(path: str, literally: str) -> None:
    if SWITCH.fullmatch(path):
        raise ValueError(
            f"takes a folder, not {path!r}; a disk_size of 0 turns the disk off. "
            f"If that is its name, {literally}"
        )
    if found := _FOR_A_SHELL.search(_part_to_make(path)):
        raise ValueError(
            f"no shell has read the {found[0].strip()} in {path!r:.80}; "
            f"write the plain path, like /mnt/ucm. If that is its name, {literally}"
        )


def _part_to_make(path: str) -> str:
    """The end of an absolute path that does not exist yet. What exists was named on purpose."""
    if not os.path.isabs(path := os.path.expanduser(path)):
        return path
    there = next(filter(os.path.lexists, (path, *map(str, Path(path).parents))))
    return path[len(there) :]
