"""Whether hits and saves work yet, and if not, what they wait for."""

import logging
from typing import Protocol

from ucm import runtime
from ucm.connector.keys.manager import KeyManager
from ucm.connector.layout.groups import Unsupported
from ucm.connector.scheduler.store_link import StoreLink
from ucm.monitor import Monitor

log = logging.getLogger("vllm.ucm")

# Each time that UCM is not ready, requests wait for it only during the first seconds.
GRACE_SECONDS = 2.0


class WeightsCheck(Protocol):
    """A further condition that the weights must meet before they are used in keys."""

    @property
    def needs_step(self) -> bool:
        """Whether a step would bring the check closer to its answer."""

    def match(self, own: object) -> bool:
        """Whether the weights that have the name `own` pass. It is False while that is unknown.

        Raises Unsupported if they never will.
        """


class Readiness:
    """UCM is ready once the weights are hashed and every rank has mapped its store's pool."""

    def __init__(
        self,
        link: StoreLink,
        keys: KeyManager,
        weights_check: WeightsCheck | None,
        monitor: Monitor,
    ) -> None:
        self.declined = False  # The weights cannot be identified, so UCM will never be ready.
        self._link = link
        self._keys = keys
        self._weights_check = weights_check
        self._monitor = monitor
        self._unready_since: float | None = None  # When a request first found UCM not ready.

    @property
    def needs_step(self) -> bool:
        """Whether an idle engine would become ready, or come closer, by stepping."""
        if self.declined:
            return False
        awaits_root = not self._keys.root and self._keys.weights.loaded.done()
        if awaits_root and (not self._weights_check or self._weights_check.needs_step):
            return True
        return self._link.needs_step

    def check(self) -> bool:
        """Whether requests can have keys, and the store can be called."""
        if not self._keys.root and not self.declined:
            try:
                self._find_root()
            except Unsupported as error:
                self._decline(str(error))
            except Exception as error:  # noqa: BLE001 - It would be raised again in every step.
                self._decline(f"{error}. Name the weights with the setting model_id.")
        ready = bool(self._keys.root and self._link.ready)
        if ready:
            self._unready_since = None
        return ready

    def is_worth_waiting(self) -> bool:
        """Whether a request that has found UCM not ready should wait, and not be recomputed."""
        now = runtime.now()
        self._unready_since = self._unready_since or now
        if now - self._unready_since < GRACE_SECONDS:
            return True
        message = f"recomputes for now: it waits for {' and '.join(self.awaited())}"
        self._monitor.note("unready_lookups", message)
        return False

    def awaited(self) -> list[str]:
        """Say in words what UCM still waits for. The list is empty once it is ready."""
        connection = self._link.connection
        awaited = [] if self._keys.root else ["the hash of the weights"]
        if not connection or connection.lost or connection.silent:
            awaited.append(self._link.failing())
        elif not self._link.ready:
            awaited.append("its workers to map the pool")
        return awaited

    def _find_root(self) -> None:
        loaded = self._keys.weights.loaded
        if not loaded.done():
            return
        name = loaded.result()
        if not self._weights_check or self._weights_check.match(name):
            self._keys.find_root()

    def _decline(self, reason: str) -> None:
        self.declined = True
        log.warning("UCM caches nothing: %s", reason)
        self._link.close()
