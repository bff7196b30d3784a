"""Paths as people type them into a variable or a flag, where no shell or parser has read them.

Any text is a valid name for a folder, so a list or a word like `off` would quietly become one.
"""

import json
import os
import re
from pathlib import Path

# A word that somebody may type to turn a feature on or off, where a path is expected.
SWITCH = re.compile(
    r"true|false|on|off|yes|no|none|null|nil|0|1|auto|default|(en|dis)abled?", re.IGNORECASE
)

_QUOTED = re.compile(r"""(["'])((?:(?!\1).)*)\1""", re.DOTALL)
# This matches what stands between the paths in `/a,/b`, `/a:/b` or `/a /b`.
_BETWEEN_PATHS = re.compile(r"[,:;\s]+(?=/|~/)")
# This matches a character that suggests a list, although no absolute path follows it.
_SEPARATOR = re.compile(r"[,:;\n]|\s/")
# This matches what a shell would have expanded or removed: variables, globs, quotes and comments.
_SHELL_SYNTAX = re.compile(r"""\$[\w{(]|[*?{}"`]|\s#|^['\[(]|^%\w+%""")


def holds_chunks(folder: str) -> bool:
    """Whether a disk tier has stored any chunk in `folder`."""
    return any(Path(os.path.expanduser(folder)).glob("v1*/*/*.ucm"))


def folders(text: str) -> list[str]:
    """Return the folders that `text` names, or raise ValueError with the way to write them.

    If a folder with exactly that name holds chunks, it is meant, however odd its name is.
    """
    try:
        named = _split(_unquoted(text))
    except ValueError:
        if holds_chunks(text):
            return [text]
        raise
    if named != [text] and holds_chunks(text):
        return [text]
    return named


def _unquoted(text: str) -> str:
    """Remove the quotes around a value, which Docker's --env-file, for example, leaves there."""
    text = text.strip()
    match = _QUOTED.fullmatch(text)
    return match[2].strip() if match else text


def _split(text: str) -> list[str]:
    if text[:1] + text[-1:] in ("[]", "()"):
        return _read_list(text[1:-1])
    named = _BETWEEN_PATHS.split(text) if text.startswith(("/", "~")) else [text]
    for folder in named:
        literally = f"write {json.dumps([folder], ensure_ascii=False)}"
        _refuse_unless_a_name(folder, literally)
        if _SEPARATOR.search(_missing_end(folder)):
            raise ValueError(
                f'{text!r:.80} may be a list; write one like ["/mnt/a", "/mnt/b"]. '
                f"If that is its name, {literally}"
            )
    return named


def _read_list(items: str) -> list[str]:
    """Read what stands between the brackets of a list in JSON, YAML or Python."""
    import yaml

    try:
        root = yaml.compose(f"[{items}]".replace("\t", " "), yaml.SafeLoader)
        nodes = root.value if isinstance(root, yaml.SequenceNode) else None
    except (yaml.YAMLError, RecursionError):
        nodes = None
    if not nodes or not all(isinstance(node, yaml.ScalarNode) for node in nodes):
        raise ValueError('cannot read that list; write it like ["/mnt/a", "/mnt/b"]')
    named = []
    for node in nodes:
        if node.style:  # An item in quotes is a name, whatever it holds.
            named.append(node.value)
        else:
            named += _split(node.value)
    return named


def _refuse_unless_a_name(path: str, literally: str) -> None:
    """Refuse a switch, and shell syntax. `literally` tells the user how to insist on the name."""
    if SWITCH.fullmatch(path):
        raise ValueError(
            f"takes a folder, not {path!r}; a disk_size of 0 turns the disk off. "
            f"If that is its name, {literally}"
        )
    found = _SHELL_SYNTAX.search(_missing_end(path))
    if found:
        raise ValueError(
            f"no shell has read the {found[0].strip()} in {path!r:.80}; "
            f"write the plain path, like /mnt/ucm. If that is its name, {literally}"
        )


def _missing_end(path: str) -> str:
    """The end of an absolute path that does not exist yet, or all of a relative path.

    Only this needs checks, because a folder that exists was given its name on purpose.
    """
    path = os.path.expanduser(path)
    if not os.path.isabs(path):
        return path
    candidates = [path, *map(str, Path(path).parents)]
    existing = next(filter(os.path.lexists, candidates))
    return path[len(existing) :]
