"""LMCache in server mode, with its fastest documented settings that need no GPU."""

import json
import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.peers import HOME, QUIET
from ucm.bench.engine import LOOPBACK, VllmServer, free_port
from ucm.bench.results import BenchmarkError
from ucm.bench.ttft import Start

ENVIRONMENT = QUIET | {"PYTHONPATH": str(HOME / "lmcache"), "UCX_NET_DEVICES": "lo"}


class LmCache:
    """LMCache as a `CacheContestant` of ucm/bench/ttft.py, with a pool of `memory_gib` GiB."""

    name = "LMCache"
    tiers = ("memory", "disk")

    def __init__(self, memory_gib: int = 2, peer_flags: Sequence[str] = ()) -> None:
        """With `peer_flags` for its server, it reads from a peer in place of a disk."""
        self._peer_flags = peer_flags
        self._memory_gib = memory_gib
        self._server: subprocess.Popen[bytes] | None = None
        self._engine: VllmServer | None = None

    def start(self, start: Start, folder: Path, tier: str) -> VllmServer:
        port = free_port()
        self._http = free_port()
        self._log = folder / "server log"
        disk = {"type": "fs_native", "base_path": str(folder / "kv")}
        command = [sys.executable, "-m", "lmcache.v1.multiprocess.http_server"]
        command += ["--host", "127.0.0.1", "--port", str(port), "--http-host", "127.0.0.1"]
        command += ["--http-port", str(self._http), "--supported-transfer-mode", "engine_driven"]
        command += ["--shm-name", f"bench{secrets.token_hex(4)}", "--no-l1-use-lazy"]
        command += ["--l1-size-gb", str(self._memory_gib)]
        command += ["--eviction-policy", "LRU", "--max-workers", "4"]
        adapter = json.dumps(disk | {"num_workers": 32, "use_odirect": True})
        command += self._peer_flags or ["--l2-adapter", adapter]
        with self._log.open("wb") as log:
            environment = os.environ | ENVIRONMENT
            self._server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        self._until(lambda: self._get("/healthcheck"))
        extra = {"host": "tcp://127.0.0.1", "port": port, "mp_transfer_mode": "engine_driven"}
        config = {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {f"lmcache.mp.{k}": v for k, v in extra.items()},
        }
        flags = ["--kv-transfer-config", json.dumps(config)]
        self._engine = start(None, folder / "log", flags, ENVIRONMENT)
        if "EngineDrivenContextShm" not in self._engine.log.read_text():
            raise BenchmarkError(
                f"LMCache does not use shared memory; /dev/shm needs {self._memory_gib} GiB free"
            )
        return self._engine

    def kill(self) -> None:
        if self._engine:
            self._engine.kill()
        if self._server:
            self._server.terminate()  # A kill would leave its pool in /dev/shm.
            self._server.wait()
        self._engine = None
        self._server = None

    def settle(self) -> None:
        def idle() -> bool:
            status = self._get("/status")["storage_manager"]
            saves = status["store_controller"]
            return not (
                saves["pending_keys_count"]
                or saves["in_flight_task_count"]
                or status["l1_manager"]["write_locked_count"]
            )

        time.sleep(0.1)
        self._until(idle)

    def empty_memory(self) -> None:
        self._get("/cache/clear", b"")

    def hits(self) -> dict[str, int]:
        """The chunks that have hit in each tier, by the server's log."""
        found = re.findall(r"retained keys \((\d+) L1, (\d+) L2\)", self._log.read_text())
        return {tier: sum(int(row[n]) for row in found) for n, tier in enumerate(self.tiers)}

    def server(self) -> psutil.Process:
        assert self._server
        return psutil.Process(self._server.pid)

    def _get(self, path: str, body: bytes | None = None) -> Any:
        with LOOPBACK.open(f"http://127.0.0.1:{self._http}{path}", body, 60) as response:
            return json.load(response)

    def _until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            with suppress(OSError):
                if condition():
                    return
            time.sleep(0.05)
        raise BenchmarkError(f"LMCache's server does not answer:\n{self._log.read_text()[-2000:]}")
