"""Starts a real `vllm serve` on loopback and talks to it. The demo and the tests use it too."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from ucm.bench.results import BenchmarkError

START_SECONDS = 900.0
REQUEST_SECONDS = 600.0

_CPU_DEFAULTS = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "TORCH_COMPILE_DISABLE": "1",  # Otherwise the first log-probability waits for g++.
}
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_SERVER_DEV_MODE": "1",  # This turns on /reset_prefix_cache.
    "PYTHONDONTWRITEBYTECODE": "",  # Otherwise every start may compile all of vLLM again.
    "VLLM_USE_V1": "1",  # Otherwise vLLM 0.9.1 may choose its older engine.
}
# With these variables, several CPU engines can run side by side on a few cores.
ONE_CORE = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
# This opener ignores any proxy that the environment names.
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Self = TypeVar("Self", bound="Endpoint")


class EngineError(BenchmarkError):
    """A server did not start, or has failed a request."""


@dataclass(frozen=True)
class Completion:
    """A server's reply to one prompt, and how long it took."""

    text: str
    tokens: list[int]
    logprobs: list[float]
    cached_tokens: int
    first_token_seconds: float
    seconds: float
    gaps: Sequence[float] = ()  # Seconds between the events that brought tokens.

    def same_as(self, other: "Completion") -> bool:
        """Whether both have the same tokens and log-probabilities, bit for bit."""
        return (self.tokens, self.logprobs) == (other.tokens, other.logprobs)


def transfer_config(settings: Mapping[str, Any], role: str = "kv_both") -> dict[str, Any]:
    """The value of vLLM's --kv-transfer-config that turns UCM on with `settings`."""
    return {
        "kv_connector": "UCMConnector",
        "kv_role": role,
        "kv_connector_extra_config": dict(settings),
    }


def is_cpu_build() -> bool:
    """Whether the installed vLLM runs on the CPU. vLLM itself also decides that by its version."""
    try:
        return "cpu" in metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise EngineError("vLLM is not installed") from None


def free_port() -> int:
    """A port on loopback that nobody is listening on at this moment."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Endpoint:
    """A process that serves OpenAI's API on loopback, and writes its output to the file `log`.

    The constructor starts `command` with --host and --port added, and waits until it is healthy.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.log = log
        self.headers = {"Content-Type": "application/json"}
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(port)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            self._await_health()
        except BaseException:
            self.kill()
            raise

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def open(self, path: str, body: Any = None) -> Any:
        """Send a POST if there is a `body`, and else a GET. Returns the open response."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, self.headers)
        return LOOPBACK.open(request, timeout=REQUEST_SECONDS)

    def post(self, path: str, body: Any) -> Any:
        """Send a POST, and return the reply: parsed if it is JSON, and else as text."""
        with self.open(path, body) as response:
            text = response.read()
        return json.loads(text) if text.startswith((b"{", b"[")) else text.decode()

    def complete(
        self, prompt: str | list[int] | None, max_tokens: int = 8, **options: Any
    ) -> Completion:
        """Stream a greedy completion of `prompt`. `options` add to the request, or override it."""
        body = {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "logprobs": 1,
            "return_tokens_as_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **options,
        }
        text = ""
        tokens = []
        logprobs = []
        cached = 0
        first = 0.0  # Seconds until the first event.
        arrivals = []
        began = time.perf_counter()
        with self.open("/v1/completions", body) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                if not first:
                    first = time.perf_counter() - began
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise EngineError(f"the request failed: {event['error']}")
                for choice in event["choices"]:
                    arrivals.append(time.perf_counter())
                    text += choice["text"]
                    steps = choice["logprobs"] or {"tokens": [], "token_logprobs": []}
                    tokens += [int(name.removeprefix("token_id:")) for name in steps["tokens"]]
                    logprobs += steps["token_logprobs"]
                details = (event.get("usage") or {}).get("prompt_tokens_details") or {}
                cached = details.get("cached_tokens", cached)
        gaps = [later - earlier for earlier, later in pairwise(arrivals)]
        return Completion(text, tokens, logprobs, cached, first, time.perf_counter() - began, gaps)

    def stop(self) -> None:
        """Ask the process to end, and kill whatever is left of it after 30 s."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.kill()

    def kill(self) -> None:
        """Send SIGKILL to the whole process group."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _await_health(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(urllib.error.URLError, ConnectionError), self.open("/health"):
                return
            time.sleep(0.2)
        lines = self.log.read_text(errors="replace").splitlines()
        errors = [line for line in lines if re.search(r"(Error|Unsupported): ", line)]
        raise EngineError(
            f"{type(self).__name__} did not start:\n" + "\n".join(errors[:5] + lines[-10:])
        )


class VllmServer(Endpoint):
    """`vllm serve` for `model`. On a GPU, vLLM keeps its defaults.

    `settings` are UCM's, and None runs vLLM without UCM. `role` is the connector's `kv_role`.
    `arguments` and `environment` add to vLLM's flags and to this process's variables.
    """

    LAUNCHER: Sequence[str] = ("-m", "vllm.entrypoints.cli.main")

    def __init__(
        self,
        model: str,
        settings: Mapping[str, Any] | None,
        log: Path,
        arguments: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        role: str = "kv_both",
    ) -> None:
        command = [sys.executable, *self.LAUNCHER, "serve", model]
        defaults = {}
        if is_cpu_build():
            command.append("--enforce-eager")
            # Any connector changes vLLM's choice of cores, so all engines get the same.
            cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
            defaults = _CPU_DEFAULTS | {"VLLM_CPU_OMP_THREADS_BIND": cores}
        command += ["--enable-prompt-tokens-details", *arguments]
        if settings is not None:
            command += ["--kv-transfer-config", json.dumps(transfer_config(settings, role))]
        super().__init__(
            command, {**defaults, **os.environ, **_ENVIRONMENT, **(environment or {})}, log
        )

    def forget(self) -> None:
        """Empty vLLM's own prefix cache, so that the next hit must be UCM's."""
        deadline = time.monotonic() + 60
        while True:
            reply = self.post("/reset_prefix_cache", {})
            # Older versions of vLLM answer with no body.
            if not reply or reply["success"]:
                return
            if time.monotonic() > deadline:
                raise EngineError("vLLM's prefix cache could not be emptied")
            time.sleep(0.05)

    def metric(self, name: str, label: str = "") -> float:
        """The sum of a metric's series that carry `label`."""
        with self.open("/metrics") as response:
            series = re.findall(rf"^{name}{{(.*)}} (\S+)$", response.read().decode(), re.MULTILINE)
        return sum(float(value) for labels, value in series if label in labels)

    def counts_tiers(self) -> bool:
        """Whether vLLM counts hits by tier, as it does from 0.32 on. `hits` needs that."""
        with self.open("/metrics") as response:
            return b'source="disk"' in response.read()

    def hits(self) -> dict[str, int]:
        """Prompt tokens so far that came from each of UCM's tiers."""
        name = "vllm:prompt_tokens_cached_by_source_total"
        sources = {"memory": "host", "disk": "disk", "peer": "p2p"}
        sources["remote"] = "external_unspecified"
        return {tier: int(self.metric(name, f'source="{each}"')) for tier, each in sources.items()}


class Router(Endpoint):
    """vllm-router, in front of prefillers and decoders."""

    def __init__(
        self, prefillers: Sequence[VllmServer], decoders: Sequence[VllmServer], log: Path
    ) -> None:
        command = [sys.executable, "-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"]
        command += ["--policy", "round_robin", "--worker-startup-check-interval", "1"]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        for flag, engines in (("--prefill", prefillers), ("--decode", decoders)):
            for engine in engines:
                command += [flag, engine.url]
        super().__init__(command, os.environ, log)
