"""Text for a terminal or a log. Names come from users and files, and may hold control characters,
which a terminal would obey."""

import logging


def printable(text: str) -> str:
    """One line, with each control character spelled out as in Python, such as `\\x1b`."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    """As `printable`, for text that is meant to have several lines."""
    return "\n".join(map(printable, text.split("\n")))


def log_to_stderr(line_format: str) -> None:
    """For a process of UCM's own. It covers the lines of libraries too."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(line_format))
    logging.basicConfig(level=logging.INFO, handlers=[handler])


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(super().format(record))  # With any traceback.
