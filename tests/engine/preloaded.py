"""A real `vllm serve` that the fork server starts, in a fraction of the usual time.

vLLM's own way is to spawn its processes, each of which imports vLLM again. test_serve.py and
tests/versions/ each keep a plain `VllmServer`, so that this way is tested too.
"""

import io
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, redirect_stdout
from unittest.mock import patch

from tests.engine import fork_server
from ucm.bench.engine import Endpoint, VllmServer, free_port


class _ForkedEndpoint(Endpoint):
    """Runs an engine's command in a process of the fork server's, not in a new interpreter."""

    def __init__(self, command, environment, log):
        if environment.get("PYTHONPATH") != os.environ.get("PYTHONPATH"):
            # The engine wants other packages than those that the fork server has imported, as
            # LMCache's does. It starts in vLLM's own way.
            super().__init__(command, environment, log)
            return
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.log = log
        self.headers = {"Content-Type": "application/json"}
        words = [*command[command.index("serve") :], "--host", "127.0.0.1", "--port", str(port)]
        log.write_bytes(b"")
        self.process = _AsPopen(fork_server.start(_serve, (words, log), environment))
        try:
            self._await_health()
        except BaseException:
            self.kill()
            raise


class PreloadedEngine(VllmServer, _ForkedEndpoint):
    """Is forked from the fork server, and so imports next to nothing. It needs vLLM 0.32."""


class _AsPopen:
    """Gives a `multiprocessing.Process` the methods of `subprocess.Popen` that `Endpoint` calls."""

    def __init__(self, process):
        self._process = process
        self.pid = process.pid

    def poll(self):
        return self._process.exitcode

    def terminate(self):
        self._process.terminate()

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("vllm serve", timeout)
        return self.poll()


def _serve(words, log):
    """Does what `vllm WORDS > LOG 2>&1` does."""
    from vllm.entrypoints.cli.main import main

    with log.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.argv = ["vllm", *words]
    main()


@contextmanager
def as_a_script(argv):
    """Sets this process up to run a benchmark or an example, and yields a buffer with its output.

    Each `VllmServer` that the script starts is a `PreloadedEngine`. Afterwards `sys.argv`, the
    environment and the handler of SIGTERM are as they were.
    """
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if not name.startswith(("ucm.", "benchmarks.")):
                continue
            for attribute in [key for key, value in vars(module).items() if value is VllmServer]:
                stack.enter_context(patch.object(module, attribute, PreloadedEngine))
        stack.enter_context(patch.object(sys, "argv", list(map(str, argv))))
        stack.enter_context(patch.dict(os.environ, fork_server.ENVIRONMENT))
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        yield stack.enter_context(redirect_stdout(io.StringIO()))
