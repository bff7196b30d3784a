"""Reads the manual's pages: their code blocks, commands, links and headings."""

import re
import subprocess
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
)


@dataclass
class Block:
    """A fenced block of code."""

    page: str
    line: int
    language: str
    text: str
    comment: str  # The text of an HTML comment just before the block, such as "not run: why".


@dataclass
class Command:
    """One command of a shell block, and the lines that the page shows as its output."""

    text: str
    shown: list[str] = field(default_factory=list)


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def _inline(page, kind):
    children = [child for token in _tokens(page) for child in token.children or []]
    return [child for child in children if child.type == kind]


def blocks(page):
    found = []
    comment = ""
    for token in _tokens(page):
        if token.type == "fence":
            found.append(Block(page, token.map[0] + 1, token.info, token.content, comment))
        is_comment = token.type == "html_block" and re.fullmatch(r"<!-- (.*) -->\s*", token.content)
        comment = is_comment[1] if is_comment else ""
    return found


def commands(block):
    """The commands of a block. In a `console` block, each begins with `$` and output follows it."""
    prompt = "$ " if block.language == "console" else ""
    found = []
    is_whole = True
    for line in block.text.splitlines():
        if not is_whole:
            found[-1].text += "\n" + line
        elif line and line.startswith(prompt):
            found.append(Command(line.removeprefix(prompt)))
        else:
            found[-1].shown += [line] if prompt else []
            continue
        is_whole = _is_whole(found[-1].text)
    assert is_whole, f"{block.page}:{block.line}: bash cannot read {found[-1].text}"
    return found


def _is_whole(command):
    """Whether a shell would run this, and not wait for the end of a quotation or a document."""
    check = subprocess.run(["bash", "-n"], input=command, text=True, capture_output=True)
    return not command.endswith("\\") and not check.stderr


def code_spans(page):
    """All text between backticks."""
    return [span.content for span in _inline(page, "code_inline")]


def links(page):
    """The targets of all links and images."""
    targets = [link.attrs["href"] for link in _inline(page, "link_open")]
    return targets + [image.attrs["src"] for image in _inline(page, "image")]


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    tokens = _tokens(page)
    seen = Counter()
    names = set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            text = "".join(child.content for child in tokens[index + 1].children)
            name = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            names.add(f"{name}-{seen[name]}" if seen[name] else name)
            seen[name] += 1
    return names
