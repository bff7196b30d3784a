"""A private store's process, which `handshake.start_server` starts.

Its arguments are the descriptor of its socket, and the id of the process that started it, by which
people and benchmarks tell whose store it is.
"""

import json
import os
import signal
import socket
import sys

from ucm import runtime
from ucm.store import handshake
from ucm.store.config import Tiers
from ucm.store.server.loop import Server
from ucm.terminal import log_to_stderr


def main() -> None:
    # vLLM kills every descendant of its engine when it stops. The fork makes this process an
    # orphan, so it has time to write its last chunks. It ends once its last client has gone.
    if os.fork():
        os._exit(0)
    log_to_stderr("(store pid=%(process)d) %(levelname)s %(message)s")
    runtime.unbind()
    tiers = Tiers(**json.loads(os.environ.pop(handshake.TIERS_VARIABLE)))
    server = Server(socket.socket(fileno=int(sys.argv[1])), tiers)
    signal.signal(signal.SIGTERM, server.stop)
    server.serve()
    server.shut_down()
    os._exit(0)  # A normal exit would wait for threads that hang in a mount.


if __name__ == "__main__":
    main()
