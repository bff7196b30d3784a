"""Hashes what a request brings besides token ids: salt, labels, LoRA adapter, media and embeddings.

UCM's keys cover their content, but vLLM's own caches know adapters and media only by name. Where
one name has stood for two contents, what vLLM reuses under that name may belong to the other
content, and must not be saved.
"""

import hashlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from cachetools import FIFOCache
from huggingface_hub import try_to_load_from_cache

from ucm import runtime
from ucm.connector import compat
from ucm.connector.keys import hashing
from ucm.connector.keys.file_digests import Stamp, Unkeyable, digest_files, stamp
from ucm.connector.keys.identity import canonical, pick
from ucm.connector.keys.labels import read_labels
from ucm.monitor import Monitor

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.lora.request import LoRARequest
    from vllm.v1.request import Request

MAX_NAMES = 1 << 16  # UCM remembers this many adapter ids, and this many names.
UNLIMITED = 1 << 31  # This is more tokens than any request has.

_LORA_SETTINGS = (
    "lora_dtype",
    "target_modules",
    "enable_tower_connector_lora",
    "enable_embedding_modules",
)


@dataclass
class ExtraKeys:
    """What one request adds to its keys."""

    limit: int = UNLIMITED  # Tokens from this position on cannot be keyed.
    marks: list[hashing.Mark] = field(default_factory=list)  # These are hashed with the tokens.
    unbroken: list[range] = field(default_factory=list)  # No hit may end at these tokens.
    labels: list[str] = field(default_factory=list)  # The digests of the request's labels.
    # vLLM's own caches know the request's media and adapter by these names.
    media_names: list[str] = field(default_factory=list)
    adapter_name: str | None = None
    # This tells whether the adapter's files are still those that were hashed. It reads the disk.
    confirm: Callable[[], bool] | None = None


class ExtraKeysReader:
    """Hashes each request's adapter, media and embeddings on one thread, in order of arrival."""

    def __init__(self, config: "VllmConfig", monitor: Monitor) -> None:
        self._config = config
        self._monitor = monitor
        self._executor = runtime.executor("content")
        # This maps an adapter's id to its files as first seen, or to None once they have changed.
        self._adapters: dict[int, list[Stamp] | None] = {}
        # This maps the name of an adapter or a media item to the digest of its content, or to None
        # if it has stood for several. The hashing thread writes it while the scheduler reads it.
        self._names: FIFOCache[str, str | None] = FIFOCache(MAX_NAMES)
        self._names_lock = threading.Lock()

    def read(self, request: "Request") -> Future[ExtraKeys]:
        """Start hashing the request's extras. A salt and labels alone are hashed at once."""
        extras = compat.extras(request)
        content = ExtraKeys(request.num_prompt_tokens if extras.resumable else UNLIMITED)
        if request.cache_salt:
            content.marks.append((0, hashing.field("salt", request.cache_salt)))
        self._add_labels(content, request)
        lora = request.lora_request
        if lora:
            content.adapter_name = f"adapter {compat.adapter_name(request)}"
            if lora.lora_int_id not in self._adapters:
                # The workers will load the adapter in this request's first step.
                self.before_adapter_loads(lora)
        if lora or extras.media or extras.embeddings is not None:
            return self._executor.submit(self._complete, content, lora, extras)
        return runtime.finished(content)

    def confirm(self, content: ExtraKeys) -> Future[bool] | None:
        """Start checking that the request's adapter is unchanged. Returns None if it has none."""
        return self._executor.submit(content.confirm) if content.confirm else None

    def ambiguous(self, name: str | None) -> bool:
        """Return whether what vLLM keeps under this name may belong to other content."""
        if name is None:
            return False
        with self._names_lock:
            return self._names.get(name) is None

    def before_adapter_loads(self, lora: "LoRARequest") -> None:
        """Note the files that the workers are about to read, so that a later change shows."""
        with suppress(Unkeyable):
            self._adapter_files(lora)

    def forget_adapter_names(self) -> None:
        """Call this when vLLM's prefix cache is empty and no request is left."""
        with self._names_lock:
            for name in [name for name in self._names if name.startswith("adapter ")]:
                del self._names[name]

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _add_labels(self, content: ExtraKeys, request: "Request") -> None:
        try:
            content.labels = read_labels(request)
        except ValueError as error:
            # The client means to erase this request later, and could not.
            self._monitor.note("bad_params", f"caches nothing for a request: {error}")
            content.limit = 0
        content.marks += [(0, hashing.field("label", label)) for label in content.labels]

    def _complete(
        self, content: ExtraKeys, lora: "LoRARequest | None", extras: compat.Extras
    ) -> ExtraKeys:
        """Add the adapter, media and embeddings to `content`. This runs on the hashing thread."""
        try:
            if lora:
                self._add_adapter(content, lora)
        except (Unkeyable, OSError) as error:
            self._monitor.note("unkeyed_adapters", f"caches nothing for a LoRA adapter: {error}")
            content.limit = 0
        for media in extras.media:
            self._add_media(content, media)
        embeds = extras.embeddings
        if embeds is not None:
            is_token = extras.is_token or [False] * len(embeds)
            content.marks += [
                (position, hashing.field("embedding", _digest(embeds[position])))
                for position in range(len(embeds))
                if not is_token[position]
            ]
        return content

    def _add_media(self, content: ExtraKeys, media: compat.Media) -> None:
        _, modality, position, data = media
        name = f"media {media.name}"
        try:
            if data is None or "address" in data:
                raise Unkeyable("vLLM's processor cache keeps its bytes from the scheduler")
            values = [(key, data[key]) for key in sorted(data)]
            if _elements(values) < position.length:
                raise Unkeyable("the request has its size, and an encoder elsewhere its bytes")
            digest = _digest([modality, values])
            self._note_name(name, digest)
            mark = hashing.field("media", _digest([digest, position.length, position.is_embed]))
            content.marks.append((position.offset, mark))
            content.media_names.append(name)
        except Unkeyable as error:
            self._monitor.note("unkeyed_media", f"caches nothing from a {modality} on: {error}")
            self._note_name(name, None)
            content.limit = min(content.limit, position.offset)
        if compat.flag(self._config, "unbroken media"):
            # In this model an item's tokens attend to each other, so no hit may end among them.
            content.unbroken.append(range(position.offset + 1, position.offset + position.length))

    def _add_adapter(self, content: ExtraKeys, lora: "LoRARequest") -> None:
        assert content.adapter_name
        digest = None
        try:
            files = self._adapter_files(lora)
            digest = digest_files(files)
        finally:
            self._note_name(content.adapter_name, digest)
        applied = pick(self._config.lora_config, _LORA_SETTINGS) | pick(lora, ["is_3d_lora_weight"])
        content.marks.append((0, hashing.field("lora", canonical([digest, applied]))))

        def confirm() -> bool:
            with suppress(Unkeyable):
                return self._adapter_files(lora) == files
            return False

        content.confirm = confirm

    def _adapter_files(self, lora: "LoRARequest") -> list[Stamp]:
        """Return the stamps of an adapter's files. Raises Unkeyable if they have ever changed.

        A worker keeps an adapter by id and may read its folder again at any time, so an id is
        trusted only while its files have never changed.
        """
        files = None
        with suppress(OSError, ValueError):
            folder = Path(os.path.expanduser(lora.lora_path))
            if not folder.is_dir():
                found = try_to_load_from_cache(lora.lora_path, "adapter_config.json")
                if isinstance(found, str):
                    folder = Path(found).parent
            files = [stamp(f) for f in sorted(folder.iterdir()) if f.name.startswith("adapter_")]
        number = lora.lora_int_id
        if number not in self._adapters and len(self._adapters) >= MAX_NAMES:
            raise Unkeyable(f"more than {MAX_NAMES} adapters have been loaded")
        if not files or self._adapters.setdefault(number, files) != files:
            self._adapters[number] = None
            raise Unkeyable(f"the files of {lora.lora_name!r} are unreadable or have changed")
        return files

    def _note_name(self, name: str, digest: str | None) -> None:
        """Record that `name` stands for this content now. A second content makes it ambiguous."""
        with self._names_lock:
            is_same = self._names.get(name, digest) == digest
            # The assignment also makes this name the last to be evicted.
            self._names[name] = digest if is_same else None


def _elements(value: object) -> int:
    """Count the elements of all tensors in a nested list."""
    if isinstance(value, list | tuple):
        return sum(map(_elements, value))
    return value.numel() if isinstance(value, torch.Tensor) else 0


def _digest(value: object) -> str:
    hasher = hashlib.sha256()

    def add(item: object) -> None:
        if isinstance(item, torch.Tensor):
            hasher.update(hashing.field("tensor", f"{item.dtype} {tuple(item.shape)}"))
            # The tensor is viewed as bytes, because numpy has no bf16.
            hasher.update(
                item.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
            )
        elif isinstance(item, list | tuple):
            hasher.update(hashing.field("list", str(len(item))))
            for member in item:
                add(member)
        elif isinstance(item, str | int | float | None):
            hasher.update(hashing.field("value", repr(item)))
        else:
            raise Unkeyable(f"it holds a {type(item).__name__}")

    add(value)
    return hasher.hexdigest()
