"""Computes checksums of the weights that a worker holds on its device now."""

import secrets
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypedDict

import torch
import xxhash

from ucm.connector import compat
from ucm.connector.keys.variables import keyed_variables

if TYPE_CHECKING:
    from vllm.distributed.eplb.eplb_state import EplbModelState
    from vllm.v1.worker.worker_base import WorkerBase

_ROW_WORDS = 4096  # A tensor's bytes are summed as rows of this many 64-bit words.


class WeightChecksum(TypedDict):
    """What one worker reports about its live weights."""

    digest: str  # This covers all of its weights except those in `experts`.
    # These are the names and digests of the experts that vLLM's load balancer may move to another
    # slot or rank.
    experts: list[tuple[str, str]]
    hidden: bool  # True if some of its weights cannot be read back.
    elsewhere: bool  # True if the model loads weights from outside the top of its folder.
    variables: dict[str, str]  # These are its environment variables that decide KV bytes.


def unknown_weights() -> WeightChecksum:
    """Return a checksum that equals no other, for weights that could not be read."""
    return WeightChecksum(
        digest=secrets.token_hex(16),
        experts=[],
        hidden=False,
        elsewhere=False,
        variables=keyed_variables(),
    )


def checksum_weights(worker: "WorkerBase") -> WeightChecksum:
    """Compute the checksum of a worker's weights. This runs in the worker, between steps."""
    try:
        models = compat.models_of(worker)
        balanced = _balanced_models(worker)
        tensors = [item for model in models for item in model.state_dict().items()]
        movable = {
            _extent(tensor)
            for state in balanced
            for layer in state.model.expert_weights
            for tensor in layer
        }
        return WeightChecksum(
            digest=_digest(
                (name, tensor)
                for name, tensor in tensors
                if isinstance(tensor, torch.Tensor) and not (movable and _extent(tensor) in movable)
            ),
            experts=[each for n, state in enumerate(balanced) for each in _experts(n, state)],
            # vLLM's CPU layers hand their weights to a library, and keep an empty tensor.
            hidden=any(name.endswith(".weight") and not t.numel() for name, t in tensors),
            elsewhere=any(
                getattr(model, "secondary_weights", None)
                or any("/" in p for p in getattr(model, "allow_patterns_overrides", None) or ())
                for model in models
            ),
            variables=keyed_variables(),
        )
    except Exception:  # noqa: BLE001 - An exception here would end the engine.
        return unknown_weights()


def _balanced_models(worker: "WorkerBase") -> list["EplbModelState"]:
    """Return the expert load balancer's (EPLB) state of each model, or [] if it is off."""
    balancer = getattr(getattr(worker, "model_runner", None), "eplb_state", None)
    return list(getattr(balancer, "model_states", {}).values())


def _experts(model_number: int, state: "EplbModelState") -> Iterator[tuple[str, str]]:
    """Yield each local expert's name and digest. The name does not depend on the expert's slot."""
    from vllm.distributed.parallel_state import get_ep_group

    rank = get_ep_group().rank_in_group
    placement = state.physical_to_logical_map.tolist()
    for layer, tensors in enumerate(state.model.expert_weights):
        slots = len(tensors[0])  # Every rank has this many slots, numbered in the order of ranks.
        for slot in range(slots):
            expert = placement[layer][rank * slots + slot]
            if expert >= 0:
                # The tensors are copied, because the sums depend on a tensor's storage offset.
                copies = (("", tensor[slot].clone()) for tensor in tensors)
                yield f"{model_number}.{layer}.{expert}", _digest(copies)


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Return a tensor's address and size, which any reshaped view of it has too."""
    return tensor.data_ptr(), tensor.nbytes


def _digest(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    hasher = xxhash.xxh3_128()
    for name, tensor in tensors:
        hasher.update(name.encode() + _sums(tensor))
    return hasher.hexdigest()


def _sums(tensor: torch.Tensor) -> bytes:
    """Return the row and column sums of a tensor's bytes, and the unaligned bytes at its ends.

    Sums run at the speed of the device's memory. They miss a change only if it cancels out in both
    directions.
    """
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
    start = min(-data.storage_offset() % 8, len(data))
    stop = len(data) - (len(data) - start) % (8 * _ROW_WORDS)
    pieces = [data[:start], data[stop:]]
    if stop > start:
        words = data[start:stop].view(torch.int64).view(-1, _ROW_WORDS)
        pieces += [words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8)]
    return torch.cat(pieces).cpu().numpy().tobytes()
