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

STUCK_SECONDS = 30.0  # Without a turn of the server's loop.


class _Quiet(WSGIRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        """Not a line for every probe."""


class Probes:
    """Neither depends on a lower tier: a store without one still serves from memory."""

    def __init__(self, host: str, port: int) -> None:
        self._address = (host, port)
        try:
            import prometheus_client
        except ImportError:
            extra = "pip install 'unified-cache-manager[metrics]'"
            raise SettingError(f"--metrics needs: {extra}") from None
        self.server: Server | None = None  # Once it lets engines in.
        self.exporter = Exporter(vars(prometheus_client))
        self._metrics = prometheus_client.make_wsgi_app()

    def listen(self) -> None:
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
        """Blocks. For a store that has taken over, and would lose the pool by giving up."""
        for attempt in count():
            try:
                return self.listen()
            except SettingError as error:
                if not attempt:
                    log.warning("UCM serves, and goes on trying %s", error)
            runtime.sleep(1)

    def _answer(self, request: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
        server, path = self.server, request["PATH_INFO"]
        if path not in ("/healthz", "/readyz"):
            return list(self._metrics(request, respond))
        if server and runtime.now() - server.stepped_at > STUCK_SECONDS:
            state, is_good = "stuck", False
        else:
            state = "starting" if not server else "stopping" if server.stopping else "ok"
            is_good = state == "ok" or path == "/healthz"
        respond(
            "200 OK" if is_good else "503 Service Unavailable", [("Content-Type", "text/plain")]
        )
        return [f"{state}\n".encode()]
