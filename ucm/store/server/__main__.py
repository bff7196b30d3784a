"""A private store's process, which `handshake.start_server` starts."""

import json
import logging
import os
import signal
import socket
import sys

from ucm import runtime
from ucm.store import handshake
from ucm.store.config import Tiers
from ucm.store.server.loop import Server


def main() -> None:
    logging.basicConfig(
        level=logging.INFO, format="(store pid=%(process)d) %(levelname)s %(message)s"
    )
    runtime.unbind()
    tiers = Tiers(**json.loads(os.environ.pop(handshake.TIERS_VARIABLE)))
    server = Server(socket.socket(fileno=int(sys.argv[1])), tiers)
    signal.signal(signal.SIGTERM, server.stop)
    server.run()
    os._exit(0)  # Without waiting for threads that hang in a mount.


if __name__ == "__main__":
    main()
