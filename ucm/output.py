"""Tables and progress bars for the `ucm` command, drawn by rich.

Each function imports rich itself. `ucm serve` and `ucm bench kernels` import this module with the
rest of the command, and neither a store's server nor a bare GPU host should need rich.
"""

import io
import sys
import time
from collections.abc import Container, Iterable, Iterator, Sequence, Sized
from typing import TypeVar

from ucm.terminal import printable

T = TypeVar("T")

REFRESH_SECONDS = 0.1
UNLIMITED_WIDTH = 1 << 20  # A console this wide never wraps or shortens a cell.


def table(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> list[str]:
    """Line up `rows` in columns, and return one line of plain text for each row.

    A heading is just the first row. The columns whose numbers are in `right` are aligned to the
    right. Cells are never read as markup, and their control characters are spelled out.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2))
    for column in range(max(map(len, rows), default=0)):
        grid.add_column(justify="right" if column in right else "left", no_wrap=True)
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    text = io.StringIO()
    Console(file=text, width=UNLIMITED_WIDTH, height=1, color_system=None).print(grid)
    return [line.rstrip() for line in text.getvalue().splitlines()]


def shows_progress() -> bool:
    """Whether `progress` draws a bar. If it does not, nobody needs to work out a total."""
    return sys.stderr.isatty()


def progress(items: Iterable[T], what: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, and meanwhile draw a bar labelled `what` on stderr if that is a terminal.

    `total` is the number of items, and by default their `len`. Without either, the bar only counts.
    The bar is erased at the end.
    """
    if not shows_progress():
        yield from items
        return

    from rich.console import Console
    from rich.progress import (
        BarColumn,
        MofNCompleteColumn,
        Progress,
        TextColumn,
        TimeRemainingColumn,
    )

    if total is None and isinstance(items, Sized):
        total = len(items)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,  # A thread that draws would disturb the timings of a benchmark.
        redirect_stdout=False,  # Results must reach stdout, which may be a pipe.
    )
    task = bar.add_task(printable(what), total=total)
    with bar:
        drawn_at = time.monotonic()
        for done, item in enumerate(items, start=1):
            yield item
            if time.monotonic() - drawn_at >= REFRESH_SECONDS:
                bar.update(task, completed=done, refresh=True)
                drawn_at = time.monotonic()
