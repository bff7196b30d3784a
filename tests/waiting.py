import time


def until(action, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := action():
                return result
        except Exception:
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() < deadline
        time.sleep(0.05)


def settles_at(read, expected, seconds=30):
    """As `until`, but a failure shows the last reading."""
    deadline = time.monotonic() + seconds
    while (reading := read()) != expected:
        assert time.monotonic() < deadline, f"{reading} is not {expected}"
        time.sleep(0.05)
