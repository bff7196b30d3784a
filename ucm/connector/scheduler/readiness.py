"""Whether hits and saves work yet, and if not, what they wait for."""

import logging

from ucm import runtime
from ucm.connector.features.multihost.weights import HostWeights
from ucm.connector.keys.manager import KeyManager
from ucm.connector.layout.groups import Unsupported
from ucm.connector.scheduler.store_link import StoreLink
from ucm.monitor import Monitor

log = logging.getLogger("vllm.ucm")

GRACE_SECONDS = 2.0  # Requests wait this long, once, for a store or a hash that is on its way.


class Readiness:
    def __init__(
        self, link: StoreLink, keys: KeyManager, hosts: HostWeights, monitor: Monitor
    ) -> None:
        self.declined = False  # The weights cannot be named, so UCM will never be ready.
        self._link, self._keys, self._hosts, self._monitor = link, keys, hosts, monitor
        self._unready_since: float | None = None  # When a request first found UCM not ready.

    @property
    def needs_step(self) -> bool:
        """Whether an idle engine would become ready, or come closer, by stepping."""
        hashed = not self._keys.root and self._keys.weights.loaded.done()
        return not self.declined and ((hashed and self._hosts.needs_step) or self._link.needs_step)

    def check(self) -> bool:
        """Whether requests can have keys, and the store can be called."""
        if not self._keys.root and not self.declined:
            try:
                loaded = self._keys.weights.loaded
                if loaded.done() and self._hosts.match(loaded.result()):
                    self._keys.find_root()
            except Unsupported as error:
                self._decline(str(error))
            except Exception as error:  # noqa: BLE001 - It would be raised again in every step.
                self._decline(f"{error}. Name the weights with the setting model_id.")
        if ready := bool(self._keys.root and self._link.ready):
            self._unready_since = None
        return ready

    def is_worth_waiting(self) -> bool:
        """For a request that has found UCM not ready."""
        now = runtime.now()
        self._unready_since = self._unready_since or now
        if now - self._unready_since < GRACE_SECONDS:
            return True
        message = f"recomputes for now: it waits for {' and '.join(self.awaited())}"
        self._monitor.note("unready_lookups", message)
        return False

    def awaited(self) -> list[str]:
        connection = self._link.connection
        awaited = [] if self._keys.root else ["the hash of the weights"]
        if not connection or connection.lost or connection.silent:
            awaited.append(self._link.failing())
        elif not self._link.ready:
            awaited.append("its workers to map the pool")
        return awaited

    def _decline(self, reason: str) -> None:
        self.declined = True
        log.warning("UCM caches nothing: %s", reason)
        self._link.close()
