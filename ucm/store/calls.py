"""How a client calls a store, whether that is one server or the servers of several hosts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from ucm import runtime
from ucm.store import messages, protocol
from ucm.store.messages import Message, Request
from ucm.store.protocol import Found, NewChunk, Reported, Reserved, Slot, StoreError

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Call(Generic[T]):
    """Once it is `done`, it has a `result` or an `error`."""

    id: int
    request: Request[T]
    done: bool = False
    result: T | None = None
    error: str | None = None
    held: bool = True  # The server may keep something for this call until it is released.
    relayed: bool = False  # Its answer comes from another host, with the output of an engine step.


class Caller(ABC):
    """For one thread. Only `wait` and `poll_until` block. `messages.py` describes each call."""

    pool_size: int  # Bytes of chunks that memory holds. It follows `ucm resize`.

    @property
    @abstractmethod
    def silent(self) -> bool:
        """The store does not answer, but may yet come back with all that it holds."""

    @property
    @abstractmethod
    def lost(self) -> bool: ...

    @abstractmethod
    def ask(self, request: Request[T]) -> Call[T]: ...

    @abstractmethod
    def tell(self, message: Message) -> None:
        """Send a message that gets no reply."""

    @abstractmethod
    def commit(self, call: Call[Reserved]) -> None: ...

    @abstractmethod
    def release(self, call: Call[T]) -> None:
        """End any call, answered or not."""

    @abstractmethod
    def poll(self, timeout: float = 0.0) -> None:
        """Take in replies, waiting up to `timeout` seconds for the first."""

    def find(self, keys: list[bytes], lease_from: int = 0, lease_bytes: int = 0) -> Call[Found]:
        return self.ask(messages.Find(keys, None, lease_from, max(lease_bytes, 0)))

    def probe(self, keys: list[bytes], timeout: float) -> Call[Found]:
        return self.ask(messages.Find(keys, probe_timeout=timeout))

    def lease(self, keys: list[bytes], timeout: float) -> Call[list[Slot | None]]:
        return self.ask(messages.Lease(keys, timeout))

    def reserve(self, chain: list[bytes], new: list[NewChunk], urgent: bool) -> Call[Reserved]:
        return self.ask(messages.Reserve(chain, new, urgent))

    def locate(self, keys: list[bytes]) -> Call[bytes | None]:
        return self.ask(messages.Locate(keys))

    def report(self, counts: dict[str, int]) -> Call[Reported]:
        return self.ask(messages.Report(counts))

    def flush(self) -> Call[bool]:
        return self.ask(messages.Flush())

    def populate(self) -> Call[bool]:
        return self.ask(messages.Populate())

    def awaits(self, what: list[str]) -> None:
        """Cuts too many texts, or too long ones."""
        texts = [text.encode(errors="replace").decode() for text in what[: protocol.MAX_AWAITED]]
        self.tell(messages.Awaits([text[: protocol.MAX_AWAITED_LENGTH] for text in texts]))

    def finish(
        self, chain: list[bytes], ends: list[bytes], reply: int, session: bytes | None = None
    ) -> None:
        self.tell(messages.Finish(chain, ends, reply, session))

    def pin(self, chain: list[bytes], seconds: float, name: bytes | None = None) -> None:
        self.tell(messages.Pin(chain, seconds, name))

    def poll_until(self, call: Call[T], deadline: float) -> None:
        """Take in replies until this call has its own. It stays open if that comes too late."""
        # A poll waits whole milliseconds.
        while not call.done and (left := deadline - runtime.now()) > 0.0005:
            self.poll(left)

    def wait(self, call: Call[T], timeout: float) -> T:
        """The call's result. Raises StoreError if it fails, or takes over `timeout` seconds."""
        deadline = runtime.now() + timeout
        while not call.done:
            if (left := deadline - runtime.now()) <= 0:
                self.release(call)
                raise StoreError(f"the store did not answer within {timeout:g} s")
            self.poll(min(left, 0.05))
        if call.error:
            raise StoreError(call.error)
        return cast(T, call.result)
