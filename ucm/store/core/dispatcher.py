"""The store's core: it passes each message to a handler, and handles the basic calls itself.

The basic calls are those that find, lease and save chunks. A feature adds its own calls with
`Dispatcher.register`, and observes the rest through `Dispatcher.hooks`.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar, cast

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store import messages, protocol
from ucm.store.config import Tiers
from ucm.store.core.cache import Cache
from ucm.store.core.disk.tier import Disk
from ucm.store.core.finder import Finder
from ucm.store.core.holds import ReadLease, Reservation
from ucm.store.core.hooks import Hooks
from ucm.store.core.leaser import Leaser
from ucm.store.core.saver import Saver
from ucm.store.core.session import IncomingCall, Session
from ucm.store.core.stalled_clients import StalledClients
from ucm.store.guard import attempt
from ucm.store.protocol import Found, StoreError, Tier

LEASE_PROBE_SECONDS = 1.0  # Before a lease, the shared tiers get this long to say what they have.

# The server keeps state for these calls, so a session may have only so many of them open.
_STAY_OPEN = (messages.Find, messages.Lease, messages.Reserve, messages.Flush)

M = TypeVar("M", bound=messages.Message)


class Dispatcher:
    """A store without sockets or features. Nothing here blocks.

    `tiers` has the store's settings, and `name` is shown to operators. Any thread may call `wake`
    to have `tick` called soon.
    """

    def __init__(
        self, cache: Cache, tiers: Tiers, name: str, wake: Callable[[], object], monitor: Monitor
    ) -> None:
        self.cache = cache
        self.disk = cast(Disk | None, cache.lower.get(Tier.DISK))
        self.tiers = tiers
        self.name = name
        self.wake = wake
        self.monitor = monitor
        self.finder = Finder(cache, monitor)
        self.leaser = Leaser(cache, monitor)
        self.saver = Saver(cache, self.leaser)
        self.hooks = Hooks(monitor)
        self.sessions: dict[bytes, Session] = {}  # The keys are their secret tokens.
        self._stalled_clients = StalledClients(cache.memory, self.leaser, monitor)
        self._populating: Future[None] | None = None
        self._handlers: dict[type[messages.Message], Callable[[IncomingCall, Any], None]] = {
            messages.Find: self._find,
            messages.Locate: self._locate,
            messages.Lease: self._lease,
            messages.Idle: self._idle,
            messages.Use: self._use,
            messages.Reserve: self._reserve,
            messages.Commit: self._commit,
            messages.Release: self._release,
            messages.Finish: self._finish,
            messages.Flush: self._flush,
            messages.Populate: self._populate,
            messages.Ping: self._ping,
        }

    def register(self, kind: type[M], handler: Callable[[IncomingCall, M], None]) -> None:
        """Have `handler` called for each message of this kind.

        The handler of a `messages.Request` must reply, now or later. It may raise StoreError to
        refuse the call. Any other exception fails only that call.
        """
        self._handlers[kind] = handler

    def open_session(self, token: bytes, send: Callable[[bytes], None]) -> None:
        """Open a session, or join the one that another process has opened with this token."""
        if token in self.sessions:
            self.sessions[token].has_workers = True
            return
        self.sessions[token] = Session(
            send, opened_at=runtime.now(), chunks_lost=self.cache.chunks_lost()
        )

    def close_session(self, token: bytes) -> None:
        """Free all that a session holds, once its last process has gone."""
        session = self.sessions.pop(token)
        self._stalled_clients.end_stall(session)
        for call_id in list(session.holds):
            attempt(self.monitor, self._end_hold, session, call_id)

    def handle(self, session: Session, data: bytes) -> None:
        """Handle one message. This is the guard around every handler, so it never raises."""
        call = IncomingCall(session, 0)
        if not attempt(self.monitor, self._dispatch, call, data):
            attempt(self.monitor, self._fail, call)

    def tick(self) -> None:
        """Do the work that is due. Call this after every event, and a few times a second.

        A step that raises does not keep the others from their turn.
        """
        self.hooks.tick.run()
        attempt(self.monitor, self._stalled_clients.tick, self.sessions.values())
        for lower in self.cache.lower.values():
            attempt(self.monitor, lower.tick)
        self.finder.tick()
        self.leaser.tick()
        self.hooks.after_tick.run()
        attempt(self.monitor, self._answer_flushes)

    def populate(self) -> Future[None]:
        """Start to map every page of the pool, unless that has been started already."""
        if not self._populating:
            self._populating = runtime.spawn(self.cache.memory.pool.populate)
        return self._populating

    def closers(self) -> list[Callable[[], object]]:
        """Return what is left to do when the server ends. Each of these functions blocks."""
        return [*(lower.close for lower in self.cache.lower.values()), *self.hooks.close]

    def _dispatch(self, call: IncomingCall, data: bytes) -> None:
        self._stalled_clients.hear(call.session)
        self._tell_pool_size(call.session)
        try:
            match protocol.decode(data):
                case [int(call_id), name, *arguments]:
                    call.id = call_id
                    message = messages.parse(name, arguments)
                case _:
                    raise StoreError("a call is [id, name, arguments...]")
            handler = self._handlers.get(type(message))
            if not handler:
                raise StoreError("unknown call")
            if isinstance(message, _STAY_OPEN):
                _check_may_open(call)
            handler(call, message)
        except StoreError as error:
            self.monitor.note("refused_calls", f"refused a call: {error}")
            call.session.reply(call.id, None, str(error))

    def _fail(self, call: IncomingCall) -> None:
        call.session.reply(call.id, None, "the store met an unexpected error; see its log")
        # A client releases nothing for a call that has failed.
        if call.id in call.session.holds:
            self._end_hold(call.session, call.id)

    def _end_hold(self, session: Session, call_id: int) -> None:
        hold = session.holds.pop(call_id)
        if isinstance(hold, ReadLease):
            self.leaser.release(hold)
        else:
            self.saver.release(hold)

    def _tell_pool_size(self, session: Session) -> None:
        """A client assumes that the pool is as large as its mapping, until it is told otherwise."""
        pool = self.cache.memory.pool
        if pool.size != (session.pool_size or pool.mapped):
            session.pool_size = pool.size
            session.reply(protocol.RESIZED, pool.size)

    # The handlers of the basic calls follow. `messages.py` describes each call.

    def _find(self, call: IncomingCall, message: messages.Find) -> None:
        holds = call.session.holds
        lease = ReadLease()
        holds[call.id] = lease

        def found(result: Found) -> None:
            if holds.get(call.id) is not lease:
                return  # The client released the call while the lower tiers were searched.
            if message.lease_bytes:
                wanted = message.keys[message.lease_from :]
                slots = self.leaser.lease_from_memory(lease, wanted, message.lease_bytes)
                skipped = [None] * (len(message.keys) - len(slots))
                result = result._replace(slots=[*skipped, *slots])
            call.reply(result)
            if lease.chunks:
                self.cache.touch(list(lease.chunks))  # The reply need not wait for this.
            else:
                del holds[call.id]

        if message.probe_timeout is None:
            self.finder.find(message.keys, found)
        else:
            self.finder.probe(message.keys, message.probe_timeout, found)

    def _locate(self, call: IncomingCall, message: messages.Locate) -> None:
        call.reply(self.finder.locate(message.keys))

    def _lease(self, call: IncomingCall, message: messages.Lease) -> None:
        holds = call.session.holds
        if not message.probe:
            holds[call.id] = self.leaser.lease(message.keys, message.timeout, call.reply)
            return
        deadline = runtime.now() + message.timeout
        placeholder = ReadLease()
        holds[call.id] = placeholder

        def probed(_: Found) -> None:
            if holds.get(call.id) is not placeholder:
                return  # The client released the call while the lower tiers were searched.
            placeholder.answered = True
            time_left = max(deadline - runtime.now(), 0.0)
            holds[call.id] = self.leaser.lease(message.keys, time_left, call.reply)

        self.finder.probe(message.keys, min(message.timeout / 2, LEASE_PROBE_SECONDS), probed)

    def _idle(self, call: IncomingCall, message: messages.Idle) -> None:
        for lease in map(call.session.lease, message.calls):
            if lease:
                lease.idle = True
        call.reply(None)

    def _use(self, call: IncomingCall, message: messages.Use) -> None:
        leases = map(call.session.lease, message.calls)
        call.reply(all(lease and self.leaser.use(lease) for lease in leases))

    def _reserve(self, call: IncomingCall, message: messages.Reserve) -> None:
        reservation = Reservation(message.chain, message.urgent)
        call.session.holds[call.id] = reservation
        call.reply(self.saver.reserve(reservation, message.new))

    def _commit(self, call: IncomingCall, message: messages.Commit) -> None:
        reservation = call.session.holds.get(message.call)
        if isinstance(reservation, Reservation):
            del call.session.holds[message.call]
            self.saver.commit(reservation)
            self.hooks.commit.run(call.session, reservation)

    def _release(self, call: IncomingCall, message: messages.Release) -> None:
        if message.call in call.session.holds:
            self._end_hold(call.session, message.call)
        elif message.call in call.session.flushing:
            call.session.flushing.remove(message.call)

    def _finish(self, call: IncomingCall, message: messages.Finish) -> None:
        self.cache.finish(message)
        self.hooks.finish.run(message)

    def _flush(self, call: IncomingCall, message: messages.Flush) -> None:
        call.session.flushing.append(call.id)

    def _answer_flushes(self) -> None:
        for session in self.sessions.values():
            if session.flushing and self.cache.flushed():
                chunks_lost = self.cache.chunks_lost()
                complete = self.cache.is_clean() and chunks_lost == session.chunks_lost
                session.chunks_lost = chunks_lost
                while session.flushing:
                    session.reply(session.flushing.pop(), complete)

    def _populate(self, call: IncomingCall, message: messages.Populate) -> None:
        call.reply(self.populate().done())

    def _ping(self, call: IncomingCall, message: messages.Ping) -> None:
        call.reply(None)


def _check_may_open(call: IncomingCall) -> None:
    session = call.session
    if call.id in session.holds:
        raise StoreError("this call's id is in use")
    if len(session.holds) + len(session.flushing) >= protocol.MAX_HOLDS:
        raise StoreError(f"a session may have {protocol.MAX_HOLDS} calls open")
