"""The soak with a second host, whose store is the first one's peer and has clients of its own."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.soak.rig import Rig
from benchmarks.soak.traffic import Count
from tests.fleet.servers import Valkey


class RigWithPeer(Rig):
    def __init__(self, folder: Path, seed: int, protected: bool = False) -> None:
        with ExitStack() as stack:
            self._directory = stack.enter_context(Valkey(folder))
            flags = ["--peer-directory", self._directory.url, "--peer-address", "127.0.0.1"]
            (folder / "peer").mkdir()
            # The same seed gives it the same key file.
            self._peer = stack.enter_context(closing(Rig(folder / "peer", seed, protected, flags)))
            self._peer.choose.seed(seed + 1)
            super().__init__(folder, seed, protected, flags)
            self._stack = stack.pop_all()
        self.faults |= {
            "the peer is frozen": self._frozen_peer,
            "the peer is killed": self._killed_peer,
            "the transport is killed": partial(self._broken_transport, "kill"),
            "the transport is frozen": partial(self._broken_transport, "suspend"),
            "the directory is lost": self._lost_directory,
        }

    def close(self) -> None:
        super().close()
        self._stack.close()

    def start_clients(self) -> None:
        super().start_clients()
        self._peer.start_clients()

    def stop_clients(self) -> None:
        super().stop_clients()
        self._peer.stop_clients()

    def count(self, what: Count) -> int:
        return super().count(what) + self._peer.count(what)

    @contextmanager
    def _frozen_peer(self) -> Iterator[None]:
        process = psutil.Process(self._peer.server.pid)
        process.suspend()
        yield
        process.resume()

    @contextmanager
    def _killed_peer(self) -> Iterator[None]:
        self._peer.server.kill()
        yield
        self._peer.kill_server()  # This starts the next one.

    @contextmanager
    def _broken_transport(self, method: str) -> Iterator[None]:
        transports = psutil.Process(self.server.pid).children()
        for transport in transports:
            with suppress(psutil.NoSuchProcess):
                getattr(transport, method)()
        yield
        for transport in transports:
            with suppress(psutil.NoSuchProcess):
                transport.resume()

    @contextmanager
    def _lost_directory(self) -> Iterator[None]:
        self._directory.kill()
        yield
        self._directory.start()
