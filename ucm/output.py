"""Text, tables and progress bars for the `ucm` command, drawn by rich.

A terminal gets colours, and tables that fit its width. A pipe gets plain text, with one line for
each row. Names come from users and files, so no text is read as markup, and control characters are
spelled out.

Each function imports rich itself. `ucm serve` and `ucm bench kernels` import this module with the
rest of the command, and neither a store's server nor a bare GPU host should need rich.
"""

import io
import sys
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from ucm.terminal import printable

if TYPE_CHECKING:
    import rich.table
    import rich.text

T = TypeVar("T")

REFRESH_SECONDS = 0.1
UNLIMITED_WIDTH = 1 << 20  # A console this wide never wraps or shortens a cell.

# These are the styles of `Styled`, by what they mean.
GOOD = "green"
WARNING = "yellow"
BAD = "bold red"
TITLE = "bold"
FAINT = "dim"


@dataclass(frozen=True)
class Styled:
    """A line or a cell that has a style on a terminal, such as `GOOD`."""

    text: str
    style: str

    def __str__(self) -> str:
        return self.text


Cell = str | Styled


@dataclass(frozen=True)
class Table:
    """Rows of cells, perhaps under `headings`. The columns numbered in `right` align right."""

    rows: Sequence[Sequence[Cell]]
    headings: Sequence[str] = ()
    right: Container[int] = ()


Part = Cell | Table  # A command's output is a list of these. Each cell among them is one line.


def write(parts: Iterable[Part]) -> None:
    """Print `parts` to stdout."""
    if sys.stdout.isatty():
        text = _for_terminal(parts)
    else:
        text = "".join(f"{line}\n" for line in plain_lines(parts))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def plain_lines(parts: Iterable[Part]) -> Iterator[str]:
    """Yield the lines that a pipe gets for `parts`."""
    for part in parts:
        if isinstance(part, Table):
            rows = [part.headings, *part.rows] if part.headings else part.rows
            yield from table(rows, part.right)
        else:
            yield printable(str(part))


def _for_terminal(parts: Iterable[Part]) -> str:
    from rich.console import Console

    console = Console()
    with console.capture() as captured:
        for part in parts:
            if isinstance(part, Table):
                console.print(_rich_table(part))
            else:
                # The terminal wraps a long line itself, so a command in it can still be copied.
                console.print(_rich_text(part), soft_wrap=True)
    return captured.get()


def _rich_table(part: Table) -> "rich.table.Table":
    from rich import box
    from rich.table import Table as RichTable

    drawn = RichTable(
        box=box.SIMPLE_HEAD, show_header=bool(part.headings), show_edge=False, pad_edge=False
    )
    for column in range(max(map(len, [part.headings, *part.rows]))):
        heading = _rich_text(part.headings[column] if part.headings else "")
        # A cell that is too wide goes on in the next line, and is never cut short.
        drawn.add_column(
            heading, justify="right" if column in part.right else "left", overflow="fold"
        )
    for row in part.rows:
        drawn.add_row(*map(_rich_text, row))
    return drawn


def _rich_text(cell: Cell) -> "rich.text.Text":
    from rich.text import Text

    return Text(printable(str(cell)), cell.style if isinstance(cell, Styled) else "")


def table(rows: Sequence[Sequence[Cell]], right: Container[int] = ()) -> list[str]:
    """Line up `rows` in columns, and return one line of plain text for each row.

    A heading is just the first row. The columns whose numbers are in `right` are aligned to the
    right.
    """
    from rich.console import Console
    from rich.table import Table as RichTable

    grid = RichTable.grid(padding=(0, 2))
    for column in range(max(map(len, rows), default=0)):
        grid.add_column(justify="right" if column in right else "left", no_wrap=True)
    for row in rows:
        grid.add_row(*map(_rich_text, row))
    text = io.StringIO()
    Console(file=text, width=UNLIMITED_WIDTH, height=1, color_system=None).print(grid)
    return [line.rstrip() for line in text.getvalue().splitlines()]


def shows_progress() -> bool:
    """Whether `progress` draws a bar. If it does not, nobody needs to work out a total."""
    return sys.stderr.isatty()


def progress(
    items: Iterable[T],
    what: str,
    total: int | None = None,
    size_of: Callable[[T], int] | None = None,
) -> Iterator[T]:
    """Yield `items`, and meanwhile draw a bar labelled `what` on stderr if that is a terminal.

    `total` is the number of items, and by default their `len`. Without either, the bar only counts.
    With `size_of`, the bar and `total` are in bytes. The bar is erased at the end.
    """
    if not shows_progress():
        yield from items
        return

    from rich.console import Console
    from rich.progress import (
        BarColumn,
        DownloadColumn,
        MofNCompleteColumn,
        Progress,
        TextColumn,
        TimeRemainingColumn,
    )

    if total is None and not size_of and isinstance(items, Sized):
        total = len(items)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(binary_units=True) if size_of else MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,  # A thread that draws would disturb the timings of a benchmark.
        redirect_stdout=False,  # Results must reach stdout, which may be a pipe.
    )
    task = bar.add_task(printable(what), total=total)
    with bar:
        drawn_at = time.monotonic()
        done = 0
        for item in items:
            yield item
            done += size_of(item) if size_of else 1
            if time.monotonic() - drawn_at >= REFRESH_SECONDS:
                bar.update(task, completed=done, refresh=True)
                drawn_at = time.monotonic()
