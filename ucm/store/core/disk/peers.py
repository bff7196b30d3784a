"""How servers on one folder keep to one quota.

A scan of the folder is too slow to repeat often. So each server keeps a note there of how many
bytes it has added in all (see `notes.py`), and reads the notes of the others, which are its peers.
"""

import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ucm.store.core.disk import notes
from ucm.store.core.disk.notes import PRIMARY_SUFFIX, SECONDARY_SUFFIX, OwnNote

HEARTBEAT_SECONDS = 5.0  # A note is written at least this often.


class News(NamedTuple):
    """What the peers' notes say, compared with the last time that they were read."""

    added: int  # The bytes that peers have added since. It is negative if they have removed more.
    present: bool  # True if any peer is alive.
    # True if a new peer has turned up with files. Only a scan can tell which of them are new.
    uncounted: bool
    skew_ns: int  # How far the file system's clock is ahead of this host's.
    quotas: frozenset[int]  # The quotas of the peers that are alive, in bytes.


class Peers:
    """Writes this server's notes and reads those of its peers.

    Its methods block, and only one thread may use it at a time.
    """

    def __init__(self, folders: Sequence[str], quota: int, store_name: str = "") -> None:
        """`quota` is this server's `disk_size`, and `store_name` is what people call the store."""
        self.quota = quota
        self.id = secrets.token_hex(8)  # This server's notes are named after this id.
        self._folder = folders[0]
        self._note = OwnNote(folders[0], self.id + PRIMARY_SUFFIX, store_name)
        self._further = [
            OwnNote(folder, self.id + SECONDARY_SUFFIX, store_name) for folder in folders[1:]
        ]
        self._totals: dict[str, int] = {}  # Each peer's total as last read, by its note's name.
        self._written = (0, 0)  # The total and the quota that this server's note shows.
        self._written_ns = 0  # When the note in the first folder was last written.
        self._further_written_ns = 0  # When the notes in the further folders were last written.

    def exchange(self, total: int) -> News:
        """Publish this server's `total`, read the peers' notes, and remove the obsolete ones.

        `total` is the bytes that this server has added since it started, less those it has removed.
        """
        self._write(total)
        now = self._note.now_ns()
        totals = {}
        present = False
        quotas = set()
        for name in self._other_names():
            path = os.path.join(self._folder, name)
            with suppress(OSError, ValueError):
                note = notes.read(path)
                totals[name] = note.total
                if note.is_alive(now):
                    present = True
                    if note.quota:
                        quotas.add(note.quota)
                if note.is_obsolete(now):
                    os.unlink(path)
        added = 0
        uncounted = False
        for name, peer_total in totals.items():
            if name in self._totals:
                added += peer_total - self._totals[name]
            elif peer_total:
                uncounted = True
        self._totals = totals
        return News(added, present, uncounted, self._note.skew_ns, frozenset(quotas))

    def leave(self, total: int) -> None:
        """Remove this server's notes as it ends, but leave its final `total` for any peers."""
        with suppress(OSError):
            if self._other_names():
                self._note.write(total, self.quota, alive=False)
            else:
                os.unlink(self._note.path)
        for note in self._further:
            with suppress(OSError):
                os.unlink(note.path)

    def close(self) -> None:
        """Release the notes' locks, as the end of the process would."""
        for note in (self._note, *self._further):
            note.close()

    def _other_names(self) -> list[str]:
        return [
            name
            for name in notes.names_in(self._folder, PRIMARY_SUFFIX)
            if name != self.id + PRIMARY_SUFFIX
        ]

    def _write(self, total: int) -> None:
        """Write the notes that are due. Errors are ignored, so a read-only folder still serves."""
        now = self._note.now_ns()
        if (total, self.quota) != self._written or _is_heartbeat_due(now, self._written_ns):
            with suppress(OSError):
                self._note.write(total, self.quota, alive=True)
                self._written = (total, self.quota)
                self._written_ns = self._note.now_ns()
        if self._further and _is_heartbeat_due(now, self._further_written_ns):
            self._further_written_ns = now
            for note in self._further:
                with suppress(OSError):
                    note.write(0, self.quota, alive=True)
                    _remove_obsolete(os.path.dirname(note.path), note.now_ns())


def _is_heartbeat_due(now_ns: int, written_ns: int) -> bool:
    # Somebody may have set the clock back since the note was written.
    return abs(now_ns - written_ns) > HEARTBEAT_SECONDS * 1e9


def _remove_obsolete(folder: str, now_ns: int) -> None:
    for name in notes.names_in(folder, SECONDARY_SUFFIX):
        path = os.path.join(folder, name)
        with suppress(OSError, ValueError):
            if notes.read(path).is_obsolete(now_ns):
                os.unlink(path)
