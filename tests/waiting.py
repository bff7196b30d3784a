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
