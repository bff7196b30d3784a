"""Checksums of the weights that a worker holds now, on its device."""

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


class Survey(TypedDict):
    """One worker's answer."""

    digest: str  # Of all its weights but `experts`.
    # The name and digest of each expert that vLLM's load balancer may move to another slot or rank.
    experts: list[tuple[str, str]]
    hidden: bool  # Whether some of its weights cannot be read back.
    elsewhere: bool  # Whether the model loads weights from outside the top of its folder.
    variables: dict[str, str]  # Those of its environment that decide KV bytes.


def unknown_weights() -> Survey:
    """A survey that equals no other."""
    return Survey(
        digest=secrets.token_hex(16),
        experts=[],
        hidden=False,
        elsewhere=False,
        variables=keyed_variables(),
    )


def survey_weights(worker: "WorkerBase") -> Survey:
    """Runs in a worker, between steps."""
    try:
        models, balanced = compat.models_of(worker), _balanced_models(worker)
        tensors = [item for model in models for item in model.state_dict().items()]
        movable = {
            _extent(tensor)
            for state in balanced
            for layer in state.model.expert_weights
            for tensor in layer
        }
        return Survey(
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
    """What the expert load balancer (EPLB) knows of each model; nothing where it is off."""
    balancer = getattr(getattr(worker, "model_runner", None), "eplb_state", None)
    return list(getattr(balancer, "model_states", {}).values())


def _experts(model_number: int, state: "EplbModelState") -> Iterator[tuple[str, str]]:
    """This rank's experts, named by their number in the model and not by the slot they are in."""
    from vllm.distributed.parallel_state import get_ep_group

    rank, placement = get_ep_group().rank_in_group, state.physical_to_logical_map.tolist()
    for layer, tensors in enumerate(state.model.expert_weights):
        slots = len(tensors[0])  # Every rank has as many, and the ranks follow each other.
        for slot in range(slots):
            if (expert := placement[layer][rank * slots + slot]) >= 0:
                # Copied, because the sums depend on where in its storage a tensor starts.
                parts = (("", tensor[slot].clone()) for tensor in tensors)
                yield f"{model_number}.{layer}.{expert}", _digest(parts)


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Address and bytes, which a tensor has in common with a reshaped view of it."""
    return tensor.data_ptr(), tensor.nbytes


def _digest(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    hasher = xxhash.xxh3_128()
    for name, tensor in tensors:
        hasher.update(name.encode() + _sums(tensor))
    return hasher.hexdigest()


def _sums(tensor: torch.Tensor) -> bytes:
    """Row and column sums of a tensor's bytes. They run at the speed of the device's memory, and
    miss a change only if it cancels out both ways."""
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
    start = min(-data.storage_offset() % 8, len(data))
    stop = len(data) - (len(data) - start) % (8 * _ROW_WORDS)
    parts = [data[:start], data[stop:]]
    if stop > start:
        words = data[start:stop].view(torch.int64).view(-1, _ROW_WORDS)
        parts += [words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8)]
    return torch.cat(parts).cpu().numpy().tobytes()
