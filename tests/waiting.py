"""Waits for a condition with a deadline, where a fixed sleep would be too short or too long."""

import time


def until(action, seconds=60):
    """Calls `action` until it returns a true value, and returns that value.

    An exception counts as a false value until the deadline, and is raised after it.
    """
    deadline = time.monotonic() + seconds
    while True:
        try:
            result = action()
            if result:
                return result
        except Exception:
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() < deadline
        time.sleep(0.05)


def settles_at(read, expected, seconds=30):
    """Waits until `read()` returns `expected`. A failure shows the last reading."""
    deadline = time.monotonic() + seconds
    reading = read()
    while reading != expected:
        assert time.monotonic() < deadline, f"{reading} is not {expected}"
        time.sleep(0.05)
        reading = read()
