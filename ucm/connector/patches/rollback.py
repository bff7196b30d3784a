"""Undoes the steps that follow a failed synchronous load, where vLLM cannot take invalid blocks.

The workers report `VOID_STEP` as an invalid block. Before vLLM reads that step's tokens, it is made
to preempt every request that may have read the unfilled blocks, and to drop their tokens in flight.
No request fails, and each goes on from its last good token.
"""

from contextlib import suppress
from typing import Any

from ucm.connector import compat
from ucm.connector.metadata import VOID_STEP
from ucm.connector.patches.engine import Engine
from ucm.connector.patches.wrapping import before, expect


def roll_back_void_steps(engine: Engine) -> None:
    """Patch vLLM's scheduler to roll back whenever a step's output reports `VOID_STEP`."""
    scheduler = engine.scheduler

    # This is deliberately not `guarded`: after a swallowed error, vLLM would send wrong tokens.
    def before_update(_: object, model_runner_output: Any) -> None:
        output = model_runner_output.kv_connector_output
        if output and VOID_STEP in output.invalid_block_ids:
            output.invalid_block_ids.remove(VOID_STEP)
            _roll_back(scheduler)

    expect(type(scheduler), "reset_prefix_cache", ("reset_running_requests",))
    expect(type(scheduler), "_handle_failed_recving", ("failed_req_ids",))
    parameters = ("scheduler_output", "model_runner_output")
    before(scheduler, "update_from_output", parameters, before_update)
    engine.patches.append("failed loads")


def _roll_back(scheduler: Any) -> None:
    # A request that waits for a load may have taken the unfilled blocks from the prefix cache.
    restart_loading_requests(scheduler, set(scheduler.requests))
    # This call preempts every running request first. It then raises if any block is still held, as
    # by a step in flight, which does no harm here.
    with suppress(RuntimeError):
        scheduler.reset_prefix_cache(reset_running_requests=True)
    if scheduler.running:
        raise RuntimeError("UCM could not stop the requests that have read a failed load's blocks")
    compat.evict_all_blocks(scheduler.kv_cache_manager)


def restart_loading_requests(scheduler: Any, request_ids: set[str]) -> None:
    """Treat as failed the asynchronous loads that any of these requests wait for.

    vLLM frees their blocks once the load has ended, and looks them up again, whatever its failure
    policy is.
    """
    recomputes = scheduler.recompute_kv_load_failures
    scheduler.recompute_kv_load_failures = True
    scheduler._handle_failed_recving(request_ids)
    scheduler.recompute_kv_load_failures = recomputes
