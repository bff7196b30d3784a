"""Patches for an engine that runs in its user's process (`VLLM_ENABLE_V1_MULTIPROCESSING=0`).

There the user's own code runs between two steps. It can write to the weights, build a second
engine, or end the process, and vLLM notices none of these.
"""

import traceback
from collections.abc import Callable
from typing import Any

from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.v1.engine.llm_engine import LLMEngine

from ucm.connector import compat
from ucm.connector.patches.wrapping import around, before


def keep_worker_connector_apart(executor: Any) -> None:
    """Keep this engine's worker connector out of vLLM's global, except during its own calls.

    vLLM keeps the workers' connector in a global, which a second engine would take for its own.
    """
    own = kv_transfer_state._KV_CONNECTOR_AGENT
    kv_transfer_state._KV_CONNECTOR_AGENT = None

    def with_own_connector(call: Callable[[], object]) -> object:
        nonlocal own
        other = kv_transfer_state._KV_CONNECTOR_AGENT
        kv_transfer_state._KV_CONNECTOR_AGENT = own
        try:
            return call()
        finally:
            own = kv_transfer_state._KV_CONNECTOR_AGENT  # A shutdown sets the global to None.
            kv_transfer_state._KV_CONNECTOR_AGENT = other

    around(executor, "collective_rpc", (), with_own_connector)
    if hasattr(kv_transfer_state, "ensure_kv_transfer_shutdown"):
        around(executor, "shutdown", (), with_own_connector)


def after_user_code(scheduler: Any, callback: Callable[[], None]) -> None:
    """Call back before each new request, and before each step that may follow the user's code.

    Within one call of `LLM.generate` or a similar method, only the first step can follow such code.
    """

    def before_step() -> None:
        if not _is_within_llm_loop():
            callback()

    before(scheduler, "add_request", (), callback)
    before(scheduler, "schedule", (), before_step)


def keep_stepping_while(condition: Callable[[], bool]) -> None:
    """Make `LLM.generate` keep stepping after its last request, while the condition holds.

    Once that call has returned, the process may end without a shutdown, as a forked one does.
    """
    engine = compat.calling(LLMEngine)
    if engine:
        requests = engine.output_processor
        around(requests, "has_unfinished_requests", (), lambda call: call() or condition())


def _is_within_llm_loop() -> bool:
    return any(
        frame.f_code.co_name == "_run_engine" and frame.f_globals["__name__"].startswith("vllm.")
        for frame, _ in traceback.walk_stack(None)
    )
