"""What `ucm serve --metrics` answers over HTTP: /metrics, /healthz and /readyz."""

import logging
import socket
from collections.abc import Callable, Iterable
from itertools import count
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from ucm import runtime
from ucm.metrics import Exporter
from ucm.settings import SettingError
from ucm.store.server.loop import Server

log = logging.getLogger("vllm.ucm")

STUCK_SECONDS = 30.0  # A server whose loop has not turned for this long fails both probes.


class _Quiet(WSGIRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, because a line for every probe would flood the log."""


class Probes:
    """Serves metrics and Kubernetes' liveness and readiness probes at `host` and `port`.

    Neither probe depends on a lower tier, because a store without one still serves from memory.
    """

    def __init__(self, host: str, port: int) -> None:
        self._address = (host, port)
        try:
            import prometheus_client
        except ImportError:
            extra = "pip install 'unified-cache-manager[metrics]'"
            raise SettingError(f"--metrics needs: {extra}") from None
        self.server: Server | None = None  # This is set once the server lets engines in.
        self.exporter = Exporter(vars(prometheus_client))
        self._metrics = prometheus_client.make_wsgi_app()

    def listen(self) -> None:
        """Begin to answer on a thread, or raise SettingError if the port is taken."""
        host, port = self._address
        try:
            family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
            kind = {"address_family": family, "daemon_threads": True}
            http = type("Http", (ThreadingMixIn, WSGIServer), kind)(self._address, _Quiet)
        except OSError as error:
            raise SettingError(f"--metrics: cannot listen on {host}:{port}: {error}") from None
        http.set_app(self._answer)
        runtime.spawn(http.serve_forever)

    def listen_when_free(self) -> None:
        """Block until `listen` succeeds. A store that has taken over loses the pool if it ends."""
        for attempt in count():
            try:
                self.listen()
                return
            except SettingError as error:
                if not attempt:
                    log.warning("UCM serves, and goes on trying %s", error)
            runtime.sleep(1)

    def _answer(self, request: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
        path = request["PATH_INFO"]
        if path not in ("/healthz", "/readyz"):
            return list(self._metrics(request, respond))
        state = self._state()
        passes = state != "stuck" if path == "/healthz" else state == "ok"
        respond("200 OK" if passes else "503 Service Unavailable", [("Content-Type", "text/plain")])
        return [f"{state}\n".encode()]

    def _state(self) -> str:
        if not self.server:
            return "starting"
        if runtime.now() - self.server.stepped_at > STUCK_SECONDS:
            return "stuck"
        return "stopping" if self.server.stopping else "ok"
