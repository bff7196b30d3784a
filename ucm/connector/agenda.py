"""Which requests need a look in which step. Most steps of a decoding request need none."""

from ucm.connector.track import Track


class Agenda:
    def __init__(self) -> None:
        self._step = 0
        self._pages: dict[int, dict[Track, None]] = {}  # By step.

    def put(self, track: Track, steps: int = 0) -> None:
        """In the next step to be taken, or so many after it."""
        self.remove(track)
        track.page = self._step + steps
        self._pages.setdefault(track.page, {})[track] = None

    def remove(self, track: Track) -> None:
        self._pages.get(track.page, {}).pop(track, None)

    def take(self) -> dict[Track, None]:
        self._step += 1
        return self._pages.pop(self._step - 1, {})
