"""How an optional feature joins the scheduler: it is told of events, and is asked a few questions.

A feature subclasses `Observer`, overrides the hooks that it needs, and is added to the list in
`startup.py`. Each call is guarded, so an exception costs that feature's work and is counted, while
the request and the other features go on.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from ucm.monitor import Monitor

if TYPE_CHECKING:
    from vllm.distributed.kv_events import KVCacheEvent

    from ucm.connector.scheduler.load.search import Search
    from ucm.connector.scheduler.save.block_refs import Pieces
    from ucm.connector.scheduler.state import Looking, RequestState
    from ucm.connector.scheduler.token_stats import Admission
    from ucm.metrics import MissReason
    from ucm.store.calls import Caller

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Observer:
    """Every hook runs on the engine's thread, so none may block. By default each does nothing."""

    # A request's life, in order.

    def arrived(self, state: "RequestState") -> None:
        """The request has reached the engine."""

    def allows_load(self, state: "RequestState") -> bool:
        """Return False to keep UCM from looking the request up. An exception counts as False."""
        return True

    def searching(self, state: "RequestState", search: "Search") -> None:
        """A search for the request's hit is about to begin. The observer may add stages to it."""

    def rejects_hit(self, state: "RequestState", search: "Search") -> "MissReason | None":
        """Return a reason to have the request recompute the hit that `search` has found.

        An exception rejects the hit too, since the observer may have been about to.
        """
        return None

    def admitted(self, state: "RequestState", admission: "Admission") -> None:
        """vLLM has allocated blocks for the request. This happens again after a preemption."""

    def load_ended(
        self, state: "RequestState", looking: "Looking", tokens: int, miss: "MissReason | None"
    ) -> None:
        """Every rank has ended the request's load of `tokens`. If it failed, `miss` says why."""

    def computed(self, state: "RequestState", pieces: "Pieces") -> None:
        """These blocks of the request hold final KV, and are about to be saved."""

    def preempted(self, state: "RequestState") -> None:
        """vLLM has taken the request's blocks back, and will ask about it again."""

    def finished(self, state: "RequestState", failed: bool) -> None:
        """vLLM is done with the request. Its last save is planned, but not yet sent."""

    def reply_params(self, state: "RequestState") -> dict[str, object]:
        """Return entries for the `kv_transfer_params` of the finished request's reply."""
        return {}

    def retired(self, state: "RequestState", connection: "Caller | None") -> None:
        """The finished request's last save has ended.

        `connection` is None if the store cannot be told of the request: the store is down, or the
        request has no chunks, or too many for one message.
        """

    # The engine's steps.

    def step(self, ready: bool, idle: bool) -> None:
        """A step is being scheduled. Most steps in which requests only decode are left out.

        `ready` says whether hits and saves work, and `idle` that nothing computes or transfers.
        """

    def busy(self) -> bool:
        """Return True to have `step` called in every step, and to keep an idle engine stepping."""
        return False

    def lingers(self) -> bool:
        """Like `busy`, but an idle engine steps for this only for a moment."""
        return False

    def owes_work(self) -> bool:
        """Return True to keep an idle engine stepping, and `LLM.generate` from returning.

        This is for what must be done before the process ends. It must not last over a few seconds.
        """
        return False

    def take_events(self) -> "list[KVCacheEvent]":
        """Return the KV events that vLLM is to publish with this step."""
        return []

    # Events between steps.

    def connected(self, connection: "Caller") -> None:
        """The engine has reached a store, perhaps a new one. No lookup has used it yet."""

    def release_blocks(self) -> None:
        """Give back all references on vLLM's blocks: vLLM needs them, or their KV is outdated."""

    def settling(self) -> None:
        """The engine is about to reset its prefix cache, to sleep or to shut down."""

    def prefix_cache_emptied(self) -> None:
        """vLLM has emptied its own prefix cache."""

    def recover(self) -> None:
        """One of this observer's hooks has raised. Drop the work that is under way.

        An observer that holds blocks or leases, or that can be `busy`, must override this. If it
        did not, a lasting fault would leak them, or keep an idle engine stepping for ever.
        """

    def close(self) -> None:
        """The engine shuts down."""


Kind = TypeVar("Kind", bound=Observer)
_HOOKS = [name for name in vars(Observer) if not name.startswith("_")]


class Observers:
    """The scheduler's one list of observers. They are called in the order of their addition."""

    def __init__(self, monitor: Monitor) -> None:
        self.has_events = False  # Some observer overrides `take_events`.
        self._monitor = monitor
        self._all: list[Observer] = []
        # A hook is called only on the observers that override it, so an unused hook costs nothing.
        self._by_hook: dict[str, list[Observer]] = {name: [] for name in _HOOKS}

    def add(self, observer: Observer) -> None:
        self._all.append(observer)
        for name, observers in self._by_hook.items():
            if getattr(type(observer), name) is not getattr(Observer, name):
                observers.append(observer)
        self.has_events = bool(self._by_hook["take_events"])

    def of_kind(self, kind: type[Kind]) -> list[Kind]:
        """Return the observers of one class."""
        return [observer for observer in self._all if isinstance(observer, kind)]

    def notify(
        self,
        hook: Callable[Concatenate[Observer, Arguments], None],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> None:
        """Call a hook, such as `Observer.arrived`, on every observer."""
        self.ask(hook, None, *args, **kwargs)

    def ask(
        self,
        hook: Callable[Concatenate[Observer, Arguments], Result],
        on_error: Result,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Result]:
        """Return each observer's answer to a hook, with `on_error` for one that raises."""
        name = hook.__name__
        answers = []
        for observer in self._by_hook[name]:
            try:
                answers.append(getattr(observer, name)(*args, **kwargs))
            except Exception:  # noqa: BLE001 - A feature's fault must not reach the request.
                self._note_error(observer, name)
                self._recover(observer)
                answers.append(on_error)
        return answers

    def _recover(self, observer: Observer) -> None:
        try:
            observer.recover()
        except Exception:  # noqa: BLE001 - The other observers must still be called.
            self._note_error(observer, "recover")

    def _note_error(self, observer: Observer, hook: str) -> None:
        message = f"met an unexpected error in {type(observer).__name__}.{hook}, and carries on"
        self._monitor.note("unexpected_errors", message, traceback=True)
