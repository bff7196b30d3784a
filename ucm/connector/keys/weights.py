"""Names the weights that the engine runs now, which need not be those that it loaded."""

import secrets
from concurrent.futures import Future
from typing import Any

import torch
import xxhash

from ucm import runtime
from ucm.connector import compat
from ucm.connector.keys.file_digests import Unkeyable
from ucm.connector.keys.identity import digest_weights
from ucm.connector.patches.engine import Engine
from ucm.settings import Settings

_ROW_WORDS = 4096


class Weights:
    def __init__(self, config: Any, settings: Settings, engine: Engine | None) -> None:
        self._engine = engine
        self._first = self._live = self._survey()
        self._doubted = self._called = False
        self._epoch = ""  # New with every change that a survey could not have shown.
        self.loaded: Future[str] = Future()
        if settings.model_id:
            self.loaded.set_result(f"model_id {settings.model_id}")
        elif any(survey.get("elsewhere") for survey in self._first):
            self.loaded.set_exception(Unkeyable("the model reads weights from other folders"))
        else:
            self.loaded = runtime.spawn(lambda: f"files {digest_weights(config)}")

    def name(self) -> str | None:
        """None while the files are being hashed. Raises Unkeyable or OSError if that failed."""
        if not self.loaded.done():
            return None
        changes = [] if self._live == self._first else [s["digest"] for s in self._live]
        return f"{changes}{self._epoch} {self.loaded.result()}"

    def doubt(self, called: bool = False) -> None:
        """Something happened that goes with a change of weights; `called`, if a worker ran code."""
        self._doubted = True
        self._called |= called

    def changed(self) -> bool:
        """Settles any doubt, and tells once of each change."""
        if not self._doubted:
            return False
        before, self._live = (self._live, self._epoch), self._survey()
        if self._called and any(survey.get("hidden") for survey in self._live):
            self._epoch = secrets.token_hex(16)
        self._doubted = self._called = False
        return (self._live, self._epoch) != before

    def _survey(self) -> list[dict[str, Any]]:
        return self._engine.on_workers(survey_weights) if self._engine else [_unknown()]


def _unknown() -> dict[str, Any]:
    return {"digest": secrets.token_hex(16)}


def survey_weights(worker: Any) -> dict[str, Any]:
    """Runs in a worker."""
    try:
        models = compat.models_of(worker)
        tensors = [item for model in models for item in model.state_dict().items()]
        hasher = xxhash.xxh3_128()
        for name, tensor in tensors:
            if isinstance(tensor, torch.Tensor):
                hasher.update(name.encode() + _sums(tensor))
        return {
            "digest": hasher.hexdigest(),
            # vLLM's CPU layers hand their weights to a library, and keep an empty tensor.
            "hidden": any(name.endswith(".weight") and not t.numel() for name, t in tensors),
            "elsewhere": any(
                getattr(model, "secondary_weights", None)
                or any("/" in p for p in getattr(model, "allow_patterns_overrides", None) or ())
                for model in models
            ),
        }
    except Exception:  # noqa: BLE001 - An exception here would end the engine.
        return _unknown()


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
