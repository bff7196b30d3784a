"""How a client calls a store, whether that is one server or the servers of several hosts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from ucm import runtime
from ucm.monitor import Series
from ucm.store import messages, protocol
from ucm.store.messages import Message, Request
from ucm.store.protocol import Found, NewChunk, Reported, Reserved, Slot, StoreError

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Call(Generic[T]):
    """A request that has been sent. Once it is `done`, it has a `result` or an `error`."""

    id: int
    request: Request[T]
    done: bool = False
    result: T | None = None
    error: str | None = None
    held: bool = True  # The server may keep something for this call until it is released.
    relayed: bool = False  # The reply comes from another host, with the output of an engine step.


class Caller(ABC):
    """A client's interface to a store, for use by one thread.

    A method that sends a request returns a `Call` at once, and a later `poll` fills in its result.
    Only `wait`, `poll_until` and a `poll` with a timeout block. The methods that are named after a
    message send that message; `messages.py` describes each one and its arguments.
    """

    pool_size: int  # The capacity of the memory tier in bytes, which `ucm resize` can change.

    @property
    @abstractmethod
    def silent(self) -> bool:
        """True while the store does not answer, but may still come back with all it holds."""

    @property
    @abstractmethod
    def lost(self) -> bool:
        """True once the session has ended for good, so that the client needs a new one."""

    @abstractmethod
    def ask(self, request: Request[T]) -> Call[T]:
        """Send a request, without waiting for its reply."""

    @abstractmethod
    def tell(self, message: Message) -> None:
        """Send a message that gets no reply."""

    @abstractmethod
    def commit(self, call: Call[Reserved]) -> None:
        """Tell the store that the slots of this reservation have been filled."""

    @abstractmethod
    def release(self, call: Call[T]) -> None:
        """End a call, answered or not, and give back the slots that it has leased or reserved."""

    @abstractmethod
    def poll(self, timeout: float = 0.0) -> None:
        """Take in replies, waiting up to `timeout` seconds for the first."""

    def find(self, keys: list[bytes], lease_from: int = 0, lease_bytes: int = 0) -> Call[Found]:
        return self.ask(messages.Find(keys, None, lease_from, max(lease_bytes, 0)))

    def probe(self, keys: list[bytes], timeout: float) -> Call[Found]:
        """Like `find`, but the store first asks the tiers that other stores write to."""
        return self.ask(messages.Find(keys, probe_timeout=timeout))

    def lease(self, keys: list[bytes], timeout: float) -> Call[list[Slot | None]]:
        return self.ask(messages.Lease(keys, timeout))

    def reserve(self, chain: list[bytes], new: list[NewChunk], urgent: bool) -> Call[Reserved]:
        return self.ask(messages.Reserve(chain, new, urgent))

    def locate(self, keys: list[bytes]) -> Call[bytes | None]:
        return self.ask(messages.Locate(keys))

    def report(self, counts: dict[Series, int]) -> Call[Reported]:
        return self.ask(messages.Report(counts))

    def flush(self) -> Call[bool]:
        return self.ask(messages.Flush())

    def populate(self) -> Call[bool]:
        return self.ask(messages.Populate())

    def awaits(self, what: list[str]) -> None:
        """Tell the store what the engine waits for. The texts are cut to the protocol's limits."""
        texts = [text.encode(errors="replace").decode() for text in what[: protocol.MAX_AWAITED]]
        self.tell(messages.Awaits([text[: protocol.MAX_AWAITED_LENGTH] for text in texts]))

    def finish(
        self, chain: list[bytes], ends: list[bytes], reply: int, session: bytes | None = None
    ) -> None:
        self.tell(messages.Finish(chain, ends, reply, session))

    def pin(self, chain: list[bytes], seconds: float, name: bytes | None = None) -> None:
        self.tell(messages.Pin(chain, seconds, name))

    def poll_until(self, call: Call[T], deadline: float) -> None:
        """Take in replies until the call is done or `runtime.now()` reaches `deadline`.

        Unlike `wait`, this leaves a late call open, so that its reply can still be used.
        """
        while not call.done:
            left = deadline - runtime.now()
            if left <= 0.0005:  # A poll waits whole milliseconds, and would round this to none.
                return
            self.poll(left)

    def wait(self, call: Call[T], timeout: float) -> T:
        """Return the call's result. Raises StoreError on failure or after `timeout` seconds."""
        deadline = runtime.now() + timeout
        while not call.done:
            left = deadline - runtime.now()
            if left <= 0:
                self.release(call)
                raise StoreError(f"the store did not answer within {timeout:g} s")
            self.poll(min(left, 0.05))
        if call.error:
            raise StoreError(call.error)
        return cast(T, call.result)
