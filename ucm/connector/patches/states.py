"""Patches for models with recurrent state."""

from collections.abc import Callable, Sequence
from typing import Any

from ucm.connector import compat
from ucm.connector.patches.engine import Engine
from ucm.connector.patches.wrapping import expect

SPLIT = "_mamba_block_aligned_split"
PARAMETERS = (
    "request",
    "num_new_tokens",
    "num_new_local_computed_tokens",
    "num_external_computed_tokens",
)
COUNT = "get_num_blocks_to_allocate"
COUNT_PARAMETERS = (
    "request_id",
    "num_tokens",
    "new_computed_blocks",
    "total_computed_tokens",
    "num_local_computed_tokens",
    "num_tokens_main_model",
)


def skips_last_block(manager: Any) -> bool:
    """Return whether vLLM may keep no state at a prompt's last whole block, where UCM's hits end.

    vLLM mostly ends a step there by itself. But some kernels, as those of Mamba-2 and KDA, can keep
    one state from within a step. With `--prefix-match-unit`, vLLM then computes the prompt in one
    go, and keeps that state at the last multiple of the unit, which lies within a block.
    """
    coordinator = manager.coordinator
    return getattr(coordinator, "enable_partial_hash_hits", False) and any(
        getattr(single, "has_prefill_checkpoint_blocks", False)
        for single in coordinator.single_type_managers
    )


def end_steps_at(engine: Engine, find_boundary: Callable[[Any], int]) -> None:
    """End a prefill step at the token that `find_boundary` returns for the request.

    The patch only offers vLLM fewer tokens, as a smaller budget would, so vLLM's own rules hold.
    """
    scheduler = engine.scheduler
    expect(type(scheduler), SPLIT, PARAMETERS)
    split = getattr(scheduler, SPLIT)

    # vLLM calls this for every request in every step, so it avoids the cost of `around`.
    def split_earlier(request: Any, num_new_tokens: int, *hits: int) -> Any:
        start = request.num_computed_tokens + sum(hits)
        if start < request.num_prompt_tokens:
            boundary = find_boundary(request)
            if start < boundary:
                num_new_tokens = min(num_new_tokens, boundary - start)
        return split(request, num_new_tokens, *hits)

    setattr(scheduler, SPLIT, split_earlier)
    engine.patches.append("last block's state")


def count_loaded_states(engine: Engine, managers: Sequence[Any]) -> None:
    """Make these managers of recurrent state count the block that a loaded state takes.

    A request that loads a state and runs in the same step needs two blocks from each manager.
    Before 0.36, vLLM checks only that one is free, and dies if the other is not.
    """
    undercounting = [manager for manager in managers if not compat.counts_loaded_state(manager)]
    for manager in undercounting:
        _count_loaded_state(manager)
    if undercounting:
        engine.patches.append("loaded state's block")


def _count_loaded_state(manager: Any) -> None:
    expect(type(manager), COUNT, COUNT_PARAMETERS)
    count = getattr(manager, COUNT)

    # vLLM calls this for every request in every step, so it avoids the cost of `around`.
    def count_both(*arguments: Any, **options: Any) -> Any:
        _, _, _, computed, on_device, step_end = arguments[: len(COUNT_PARAMETERS)]
        blocks = count(*arguments, **options)
        if on_device < computed < step_end:  # The request loads a state and runs in this step.
            return blocks + 1
        return blocks

    setattr(manager, COUNT, count_both)
