"""The store's boundary for bugs: an exception costs one piece of work, and not the server."""

from collections.abc import Callable
from typing import ParamSpec

from ucm.monitor import Monitor

P = ParamSpec("P")


def attempt(monitor: Monitor, work: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> bool:
    """Call `work` with the arguments. If it raises, count and log that, and return False."""
    try:
        work(*args, **kwargs)
    except Exception as error:  # noqa: BLE001 - Every other client still needs the store.
        message = f"goes on after an unexpected error in its store: {error!r:.200}"
        monitor.note("unexpected_errors", message, traceback=True)
        return False
    return True
