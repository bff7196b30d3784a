"""Single calls to a store that is running, for commands and benchmarks."""

from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

from ucm.store import handshake
from ucm.store.connection import Connection, Wire
from ucm.store.messages import Request
from ucm.store.protocol import StoreError

T = TypeVar("T")

JOIN_SECONDS = 2.0
CALL_SECONDS = 30.0


class StoreEnded(StoreError):
    """A private store has ended with its engine, which is no fault.

    A shared store that is gone is expected to come back, so it raises a plain StoreError.
    """


@dataclass(frozen=True)
class Store:
    """A running store on this host, at an address such as `handshake.find_servers` returns."""

    address: str

    @property
    def name(self) -> str:
        return handshake.name_of(self.address)

    def ask(self, request: Request[T]) -> T:
        """Send one request, and wait for its result.

        Each call has a session of its own, because an open session keeps a private store alive.
        """
        try:
            with closing(Connection(Wire(self.address, None, JOIN_SECONDS))) as connection:
                return connection.wait(connection.ask(request), CALL_SECONDS)
        except StoreError:
            if handshake.is_private(self.address) and self.address not in handshake.find_servers():
                raise StoreEnded(f"{self.name} has ended") from None
            raise
