"""Reads the encryption keys from the file that the setting `key_file` names.

The file has one key of 64 hex digits on each line, and `#` starts a comment. No error message here
repeats any of the file's content.
"""

import json
import os
import re
import stat
import subprocess
import sys
from importlib.util import find_spec

from ucm import paging
from ucm.settings import MAX_FILE_BYTES, SettingError, format_size
from ucm.store import chunk, host

MAX_KEYS = 64
CHECK_SECONDS = 60.0  # How long `check_in_subprocess` waits for the file, whose mount may hang.
ADVICE = "Make a key with: openssl rand -hex 32"


def open_codec(path: str) -> chunk.Codec:
    """Return the codec for the key file at `path`, or the plain one if `path` is empty."""
    if not path:
        return chunk.PLAIN
    keys = read_keys(path)
    # This import needs `cryptography`, which is optional.
    from ucm.store.encryption import Encrypted

    return Encrypted(keys)


def check_in_subprocess(path: str) -> None:
    """Raise SettingError if `read_keys` would, without reading the keys into this process.

    The caller may be an engine, whose core dumps UCM cannot keep the keys out of.
    """
    command = [*host.python_command(__name__), path]
    try:
        check = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=CHECK_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SettingError(f"UCM setting key_file: {path} did not answer in time") from None
    if check.returncode:
        failure = f"UCM setting key_file: the check of {path} ended with code {check.returncode}"
        raise SettingError(check.stdout.decode(errors="replace") or failure)


def read_keys(path: str) -> list[bytes]:
    """Return the 256-bit keys in the file's order, or raise SettingError.

    From now on, a core dump of this process holds none of its memory.
    """
    paging.keep_process_out_of_dumps()
    try:
        if not find_spec("cryptography"):
            raise ValueError("it needs: pip install 'unified-cache-manager[encryption]'")
        return _parse(_read(path))
    except UnicodeDecodeError:
        cause = f"it is not text. {ADVICE}"
    except OSError as error:
        cause = str(error.strerror)
    except ValueError as error:
        cause = str(error)
    raise SettingError(f"UCM setting key_file: {path}: {cause}")


def _read(path: str) -> str:
    # Every start of a store reads the keys again, so a pipe will not do.
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ValueError("it is not a file")
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        data = file.read(MAX_FILE_BYTES + 1)
    if _is_open_to_others(status) and not _is_mounted_secret(path):
        raise ValueError(
            f"other users can read or change it, with mode {stat.S_IMODE(status.st_mode):04o}. "
            "Use chmod 600, or for a Kubernetes secret, defaultMode: 0440"
        )
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {format_size(MAX_FILE_BYTES)}")
    # This is how `json.loads` reads bytes: UTF-8, -16 or -32, with or without a byte-order mark.
    return data.decode(json.detect_encoding(data))


def _is_open_to_others(status: os.stat_result) -> bool:
    """Return whether other users can read or write the file.

    A group that this process belongs to may have access, because a pod's `fsGroup` works that way.
    """
    own_group = status.st_gid in (os.getegid(), *os.getgroups())
    return bool(status.st_mode & (0o006 if own_group else 0o066))


def _is_mounted_secret(path: str) -> bool:
    """Return whether the file is a Kubernetes secret, which only its pod sees despite mode 0644.

    Kubernetes puts such files into a folder that a link named `..data` leads to.
    """
    folder = os.path.dirname(os.path.realpath(path))
    return os.path.realpath(os.path.join(os.path.dirname(folder), "..data")) == folder


def _parse(text: str) -> list[bytes]:
    keys = []
    for number, line in enumerate(text.splitlines(), 1):
        digits = line.partition("#")[0].strip()
        if not digits:
            continue
        if not re.fullmatch("[0-9a-fA-F]+", digits):
            raise ValueError(f"line {number} is not all hex digits. {ADVICE}")
        if len(digits) != 64:
            raise ValueError(f"line {number} has {len(digits)} hex digits, not 64. {ADVICE}")
        keys.append(bytes.fromhex(digits))
    if not keys:
        raise ValueError(f"it holds no key. {ADVICE}")
    if len(keys) > MAX_KEYS:
        raise ValueError(f"it holds more than {MAX_KEYS} keys")
    return keys


if __name__ == "__main__":  # `check_in_subprocess` runs this.
    try:
        read_keys(sys.argv[1])
    except SettingError as refusal:
        sys.stdout.buffer.write(str(refusal).encode())
        sys.exit(1)
