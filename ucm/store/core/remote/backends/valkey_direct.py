"""Connections to Valkey that move a value straight between their socket and the pool.

The library alone would copy a value twice before it sends it, and three times after it has arrived,
all while it holds the interpreter lock. It still does everything else, such as a cluster's routing.
"""

from io import BufferedReader
from typing import Any

from valkey import exceptions
from valkey.connection import Connection, ConnectionPool, PythonRespSerializer, SSLConnection

# The packer sends an argument of more than this many bytes without copying it.
_PACKER = PythonRespSerializer(64 << 10, ConnectionPool().get_encoder().encode)
_MAX_LINE_BYTES = 4096
_NULLS = (b"$-1", b"_")  # These are the replies for a missing key in RESP2 and in RESP3.


class KeyWithSlot(str):
    """A key whose GET fills `slot`, and returns the value's size in place of the value.

    The size is 0 if the key is missing. If it is more than the slot's, the slot holds garbage.
    """

    slot: memoryview


class DirectPool(ConnectionPool):  # type: ignore[misc]
    """A pool of connections that know `KeyWithSlot`."""

    def __init__(self, connection_class: type = Connection, **options: Any) -> None:
        direct = _DirectTls if connection_class is SSLConnection else _Direct
        super().__init__(connection_class=direct, command_packer=_PACKER, **options)


class _Direct(Connection):  # type: ignore[misc]
    _slot: memoryview | None = None  # The next reply goes here.

    def send_command(self, *arguments: object, **options: Any) -> None:
        self._slot = None  # The library may first connect, and read replies to other commands.
        super().send_command(*arguments, **options)
        if isinstance(arguments[-1], KeyWithSlot):
            self._slot = arguments[-1].slot

    def read_response(self, *arguments: object, **options: Any) -> object:
        slot, self._slot = self._slot, None
        if slot is None:
            return super().read_response(*arguments, **options)
        try:
            with self._sock.makefile("rb") as stream:
                reply = _read_reply(stream, slot)
        except (OSError, ValueError) as error:
            self.disconnect()  # The rest of this reply must not be taken for the next one.
            is_late = isinstance(error, TimeoutError)
            kind = exceptions.TimeoutError if is_late else exceptions.ConnectionError
            raise kind(f"cannot read a value: {error}") from error
        if isinstance(reply, str):
            raise self._parser.parse_error(reply)
        return reply


class _DirectTls(_Direct, SSLConnection):  # type: ignore[misc]
    """The same connection, over TLS."""


def _read_reply(stream: BufferedReader, slot: memoryview) -> int | str:
    """Read the reply to a GET into `slot`. Return the value's size, or the server's error."""
    line = stream.readline(_MAX_LINE_BYTES)
    if not line.endswith(b"\r\n"):
        raise ValueError("the reply is cut short")
    line = line.removesuffix(b"\r\n")
    if line in _NULLS:
        return 0
    if line.startswith(b"-"):
        return line[1:].decode(errors="replace")
    if not line.startswith(b"$") or not line[1:].isdigit():
        raise ValueError("the reply is no string")
    size = int(line[1:])
    left = size
    while left:
        # A value that is too long is read to its end too, each piece over the one before.
        received = stream.readinto(slot[:left])
        if not received:
            break
        left -= received
    if stream.read(2) != b"\r\n":
        raise ValueError("the reply is cut short")
    return size
