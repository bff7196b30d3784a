"""Proxies on loopback that put a fault between a store and a real server."""

import http.client
import socket
import socketserver
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler


@contextmanager
def _serving(handler, **state):
    """Serve on a free port. The handler finds `state` as attributes of `self.server`."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler, False) as proxy:
        proxy.daemon_threads = True
        proxy.request_queue_size = 128
        proxy.server_bind()
        proxy.server_activate()
        vars(proxy).update(state, port=proxy.server_address[1])
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def tcp(target, pause=0.0):
    """Passes each new connection to the port `target`, and sleeps for `pause` after each piece.

    A piece has at most 256 KiB. If a test sets the proxy's `reply_bytes`, the proxy passes on only
    that many more bytes of replies. It then sets its event `stalled`, and drops the rest.
    """
    stalled = threading.Event()
    return _serving(_Pipe, target=target, pause=pause, reply_bytes=None, stalled=stalled)


def throttling(target, status):
    """Answers the next `refusals` requests with this HTTP status, as a busy S3 server does."""
    return _serving(_SlowDown, target=target, status=status, refusals=0)


def through(proxy, server):
    """The URL that reaches `server` through `proxy`."""
    return server.url.replace(str(server.port), str(proxy.port))


class _Pipe(socketserver.BaseRequestHandler):
    def handle(self):
        with (
            suppress(ConnectionRefusedError),  # The test has killed the server.
            socket.create_connection(("127.0.0.1", self.server.target)) as far,
        ):
            threading.Thread(target=self._pump, args=[far, self.request], daemon=True).start()
            self._pump(self.request, far)

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(256 << 10):
                sink.sendall(self._limit(data) if sink is self.request else data)
                time.sleep(self.server.pause)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _limit(self, reply):
        """Return the start of a reply that is still within the proxy's `reply_bytes`."""
        proxy = self.server
        if proxy.reply_bytes is None:
            return reply
        allowed = reply[: proxy.reply_bytes]
        proxy.reply_bytes -= len(allowed)
        if len(allowed) < len(reply):
            proxy.stalled.set()
        return allowed


class _SlowDown(BaseHTTPRequestHandler):
    def _answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.refusals > 0:
            self.server.refusals -= 1
            self.send_error(self.server.status, "Slow Down")
            return
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as far:
            far.request(self.command, self.path, body, dict(self.headers))
            response = far.getresponse()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.read())

    do_GET = do_HEAD = do_PUT = _answer

    def log_message(self, *_):
        pass
