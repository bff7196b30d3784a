"""Helpers for tests that use a real store through a `Client`, and look at its files."""

import random
from contextlib import suppress
from pathlib import Path

import psutil

MIB = 1 << 20

# The ways to damage a chunk file. Each function takes the file's bytes and those of another chunk's
# file, and returns the damaged bytes. None means that the file is deleted.
DAMAGE = {
    "flipped": lambda data, other: data[:9000] + bytes([data[9000] ^ 1]) + data[9001:],
    "flipped header": lambda data, other: data[:33] + bytes([data[33] ^ 1]) + data[34:],
    "cut": lambda data, other: data[:8192],
    "cut oddly": lambda data, other: data[:-1],
    "grown": lambda data, other: data + b"x",
    "empty": lambda data, other: b"",
    "swapped": lambda data, other: other,
    "deleted": None,
}


def value(seed, size=200_000):
    """Random bytes that are the same for the same seed."""
    return random.Random(seed).randbytes(size)


def chunk_files(folder):
    return sorted(Path(folder).glob("v1/*/*.ucm"))


def size_on_disk(folder):
    """The bytes of the chunk files in a disk tier, including those that are being written."""
    total = 0
    # List the files first, so that a file and the one that replaces it never both count.
    for file in list(folder.glob("v1/*/*.ucm*")):
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def server_of(client):
    """The process of the server that a client has joined."""
    return psutil.Process(client._connection.wire._member.server_pid)
