"""Makes text safe for a terminal or a log.

Names come from users and files, and may hold control characters, which a terminal would obey.
"""

import logging


def printable(text: str) -> str:
    """Return `text` as one line, with control characters spelled out, such as `\\x1b`."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    """Like `printable`, but keep the line breaks."""
    return "\n".join(map(printable, text.split("\n")))


def log_to_stderr(line_format: str) -> None:
    """Set up logging in a process of UCM's own. Lines from libraries are made printable too."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(line_format))
    logging.basicConfig(level=logging.INFO, handlers=[handler])


class _Formatter(logging.Formatter):
    """Keeps a message on one line. Only a traceback after it may have several."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(super().format(record))
