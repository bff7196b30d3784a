"""What `ucm serve --metrics` answers over HTTP: /metrics, /healthz and /readyz."""

from collections.abc import Callable, Iterable
from typing import Any

from ucm import runtime
from ucm.metrics import Exporter
from ucm.settings import SettingError
from ucm.store.server.loop import Server

STUCK_SECONDS = 30.0  # Without a turn of the server's loop.


class Probes:
    """Neither depends on a lower tier: a store without one still serves from memory."""

    def __init__(self, host: str, port: int) -> None:
        try:
            import prometheus_client
        except ImportError:
            extra = "pip install 'unified-cache-manager[metrics]'"
            raise SettingError(f"--metrics needs: {extra}") from None
        self.server: Server | None = None  # Once it lets engines in.
        self.exporter = Exporter(vars(prometheus_client))
        try:
            http, _ = prometheus_client.start_http_server(port, host)
        except OSError as error:
            raise SettingError(f"--metrics: cannot listen on {host}:{port}: {error}") from None
        self._metrics = prometheus_client.make_wsgi_app()
        http.set_app(self._answer)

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
