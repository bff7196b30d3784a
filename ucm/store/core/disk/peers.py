"""The other servers on a folder. Each keeps a note there of how much it has added in all, so that
they keep to one quota between their scans."""

import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ucm.store.core.disk import notes
from ucm.store.core.disk.notes import FIRST, FURTHER, OwnNote

BEAT_SECONDS = 5.0  # A note is written at least this often.


class News(NamedTuple):
    added: int  # Bytes, by the others, since the last news. Negative if they removed more.
    present: bool  # Whether any other server is alive.
    uncounted: bool  # A note is new, and nobody knows how much of its total a scan has seen.
    skew_ns: int  # From this host's clock to the file system's, which all hosts can agree on.
    quotas: frozenset[int]  # Those of the other servers that are alive, in bytes.


class Peers:
    """Every method blocks. For one thread at a time."""

    def __init__(self, folders: Sequence[str], quota: int, store_name: str = "") -> None:
        self.quota = quota
        self.id = secrets.token_hex(8)  # This server's notes are named after it.
        self._folder = folders[0]
        self._note = OwnNote(folders[0], self.id + FIRST, store_name)
        self._further = [OwnNote(folder, self.id + FURTHER, store_name) for folder in folders[1:]]
        self._seen: dict[str, int] = {}  # Each other note's total, by its name.
        self._written = (0, 0)  # The total, and the quota.
        self._written_ns = 0
        self._further_ns = 0  # When the further notes were written.

    def exchange(self, total: int) -> News:
        self._write(total)
        now = self._note.now_ns()
        seen = {}
        present = False
        quotas = set()
        for name in self._other_names():
            path = os.path.join(self._folder, name)
            with suppress(OSError, ValueError):
                note = notes.read(path)
                seen[name] = note.total
                if note.is_alive(now):
                    present = True
                    quotas.add(note.quota)
                if note.is_obsolete(now):
                    os.unlink(path)
        before = self._seen
        self._seen = seen
        added = sum(total - before.get(name, total) for name, total in seen.items())
        uncounted = any(total for name, total in seen.items() if name not in before)
        return News(added, present, uncounted, self._note.skew_ns, frozenset(filter(None, quotas)))

    def leave(self, total: int) -> None:
        with suppress(OSError):
            if self._other_names():
                self._note.write(total, self.quota, alive=False)
            else:
                os.unlink(self._note.path)
        for note in self._further:
            with suppress(OSError):
                os.unlink(note.path)

    def close(self) -> None:
        """Let go of the notes' locks, as the end of the process would."""
        for note in (self._note, *self._further):
            note.close()

    def _other_names(self) -> list[str]:
        return [name for name in notes.names_in(self._folder, FIRST) if name != self.id + FIRST]

    def _write(self, total: int) -> None:
        """A read-only folder still serves."""
        now = self._note.now_ns()
        if (total, self.quota) != self._written or abs(now - self._written_ns) > BEAT_SECONDS * 1e9:
            with suppress(OSError):
                self._note.write(total, self.quota, alive=True)
                self._written = (total, self.quota)
                self._written_ns = self._note.now_ns()
        if self._further and abs(now - self._further_ns) > BEAT_SECONDS * 1e9:
            self._further_ns = now
            for note in self._further:
                with suppress(OSError):
                    note.write(0, self.quota, alive=True)
                    _remove_obsolete(os.path.dirname(note.path), note.now_ns())


def _remove_obsolete(folder: str, now_ns: int) -> None:
    for name in notes.names_in(folder, FURTHER):
        path = os.path.join(folder, name)
        with suppress(OSError, ValueError):
            if notes.read(path).is_obsolete(now_ns):
                os.unlink(path)
