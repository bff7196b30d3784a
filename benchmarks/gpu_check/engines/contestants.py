"""Starts one contestant's engine, and takes it through the trials."""

import json
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.engines.plan import Plan
from benchmarks.gpu_check.engines.trials import PLAIN, Trials
from benchmarks.gpu_check.report import Report
from ucm.bench.engine import VllmServer
from ucm.bench.private_store import empty_memory_tier, end_with_store, store_of
from ucm.bench.results import BenchmarkError
from ucm.bench.store import drop_from_page_cache
from ucm.store import messages

UCM = "UCM"
FROM_DISK = "UCM from disk"
# The keys are the contestants' names on the command line. The first is the baseline.
CONTESTANTS = {
    "none": PLAIN,
    "ucm": UCM,
    "offloading": "OffloadingConnector",
    "simple": "SimpleCPUOffloadConnector",
    "ucm-disk": FROM_DISK,
}
READY_SECONDS = 120.0
REGISTERED = "UCM has host-registered its whole pool"
FLAGS = ["--load-format", "dummy", "--worker-cls", "benchmarks.gpu_check.engines.worker.Worker"]


def race(
    name: str, plan: Plan, model: Path, flags: Sequence[str], log: Path, report: Report
) -> None:
    """Run all trials on the contestant `name`, and add the results to `report`.

    `flags` go to `vllm serve`, and `log` takes the engine's output.
    """
    with ExitStack() as stack:
        disk = Path(stack.enter_context(tempfile.TemporaryDirectory("", "kv-", model.parent)))
        flags = [*FLAGS, "--max-model-len", str(plan.longest), *flags, *_peer_flags(name, plan)]
        began = time.monotonic()
        engine = VllmServer(str(model), _settings(name, plan, disk), log, flags)
        stack.callback(engine.kill)
        engine.complete(plan.tokens(plan.lengths[0], "warm-up"))
        if name in (UCM, FROM_DISK):
            end_with_store(stack, engine)
            _await_ready(engine)
        report.results.notes.append(f"{name}: ready after {time.monotonic() - began:.0f} s.")

        before_hit = partial(_empty_memory, engine, disk) if name == FROM_DISK else lambda: None
        trials = Trials(name, engine, plan, report, before_hit)
        for length in plan.lengths:
            report.attempt(f"{name}: {length} tokens", partial(trials.first_tokens, length))
        if name != PLAIN:
            report.attempt(f"{name}: hits at the same time", trials.concurrent_hits)
        if name != FROM_DISK:
            report.attempt(f"{name}: only misses", trials.only_misses)
            report.attempt(f"{name}: chats", trials.chats)
        if name in (UCM, FROM_DISK):
            tier = "disk" if name == FROM_DISK else "memory"
            report.attempt(f"{name}: its tier and its faults", partial(_check_ucm, engine, tier))


def _settings(name: str, plan: Plan, disk: Path) -> dict[str, Any] | None:
    """Return UCM's settings for a contestant, or None if it does not use UCM."""
    # Random weights have no files that UCM could hash, so they need a `model_id`.
    settings = {"cpu_size": plan.pool_bytes, "model_id": plan.title}
    if name == FROM_DISK:
        return settings | {"disk_path": str(disk), "disk_size": plan.pool_bytes // 4}
    if name == UCM:
        return settings | {"disk_size": 0}  # The other connectors have no disk either.
    return None


def _peer_flags(name: str, plan: Plan) -> list[str]:
    if name in (PLAIN, UCM, FROM_DISK):
        return []
    config = {"kv_connector": name, "kv_role": "kv_both"}
    extra = {"kv_connector_extra_config": {"cpu_bytes_to_use": plan.pool_bytes}}
    return ["--kv-transfer-config", json.dumps(config | extra)]


def _await_ready(engine: VllmServer) -> None:
    """Wait until UCM has pinned its pool. The other connectors do that before they serve."""
    deadline = time.monotonic() + READY_SECONDS
    while not (engine.metric("ucm_ready") and REGISTERED in engine.log.read_text(errors="replace")):
        if time.monotonic() > deadline:
            raise BenchmarkError(f"UCM did not get ready; see {engine.log}")
        time.sleep(0.5)


def _empty_memory(engine: VllmServer, disk: Path) -> None:
    store_of(engine).ask(messages.Flush())
    empty_memory_tier(engine)
    drop_from_page_cache(disk)


def _check_ucm(engine: VllmServer, tier: str) -> None:
    tiers = [name for name, tokens in engine.hits().items() if tokens]
    if tiers != [tier]:
        raise BenchmarkError(f"the hits came from {tiers}")
    log = engine.log.read_text(errors="replace")
    if "native CUDA" not in log or "UCM falls back" in log:
        raise BenchmarkError("the native engine did not move the bytes")
    faults = engine.metric("ucm_faults_total")
    if faults:
        raise BenchmarkError(f"UCM counted {faults:.0f} faults; see {engine.log}")
