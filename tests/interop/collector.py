"""A real OpenTelemetry Collector: otel-tui, a build of it whose exporter draws on a terminal."""

import os
import pty
import re
import select
import subprocess
import sys
import termios

from tests import systems
from tests.fleet.servers import free_port
from tests.waiting import until

ROWS = 90
COLUMNS = 220


class Collector:
    """Takes OTLP over gRPC at `endpoint`. What it has received is read off its screen."""

    def __init__(self):
        sys.path.append(str(systems.pip("pyte", "pyte==0.8.2", "wcwidth")))
        import pyte

        program = systems.conda("otel-tui", "otel-tui=0.7.1") / "otel-tui"
        port = free_port()
        self.endpoint = f"grpc://127.0.0.1:{port}"
        self._screen = pyte.Screen(COLUMNS, ROWS)
        self._stream = pyte.ByteStream(self._screen)
        self._terminal, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (ROWS, COLUMNS))
        command = ["setsid", "--ctty", program, "--host", "127.0.0.1", "--grpc", str(port)]
        command += ["--http", str(free_port()), "--disable-internal-metrics"]
        environment = os.environ | {"TERM": "xterm", "LANG": "C.UTF-8"}
        self._process = subprocess.Popen(
            command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment
        )
        os.close(theirs)

    def __enter__(self):
        until(lambda: "Filter by service" in self._read())
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        os.close(self._terminal)

    def clear(self):
        """Go back to the list of traces, and empty it."""
        self._press(b"\x1b")
        until(lambda: "Filter by service" in self._read())
        self._press(b"\x18")  # This is Ctrl-X.
        until(lambda: "_request" not in self._read())

    def open_trace(self):
        """Show the first trace once it has UCM's span and vLLM's, and return the screen."""

        def shown():
            if "Trace Timeline" in self._read():  # That view shows no span that came later.
                self._press(b"\x1b")
            if "_request" in self._read():
                self._press(b"\r")
            screen = self._read()
            is_whole = all(f"{name}_request" in screen for name in ("ucm", "llm"))
            return is_whole and "Trace Timeline" in screen and screen

        return until(shown, 60)

    def attributes_of(self, span):
        """Select a span of the open trace, and return its attributes as text."""

        def details():
            screen = self._read()
            if f"name: {span}" in screen:
                return screen
            self._press(b"j")  # This selects the next span.
            return None

        return dict(re.findall(r"─([\w.]+): (.*?) *[│║]", until(details)))

    def _press(self, key):
        os.write(self._terminal, key)
        self._read()

    def _read(self):
        while select.select([self._terminal], [], [], 0.3)[0]:
            self._stream.feed(os.read(self._terminal, 1 << 16))
        return "\n".join(self._screen.display)
