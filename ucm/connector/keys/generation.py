"""Lists what a root was made from as flat fields, so that people can compare two generations."""

import hashlib
import json
from collections.abc import Iterator, Sequence

from ucm.connector.keys.harmless import Description
from ucm.connector.keys.identity import canonical
from ucm.connector.layout.groups import Group
from ucm.store.generation import MAX_CHARS, MAX_FIELDS

MAX_VALUE_CHARS = 60  # A longer value is replaced by its digest.
MAX_ENTRIES = 200  # A larger dictionary counts as one value, and is not flattened.


def list_fields(engine: Description, weights: str, groups: Sequence[Group]) -> dict[str, str]:
    """Flatten the normalised config, the weights' name and the cache's shape to short strings."""
    layers = [layer for group in groups for layer in group.layers]
    shapes = [
        [group.plain or group.block_tokens, group.block_rows / group.block_tokens]
        + [(layer.heads, layer.width, layer.dtype) for layer in group.layers]
        for group in groups
    ]
    values: dict[str, object] = {
        "weights": _digest(weights),
        "cache_shapes": _digest(canonical(shapes)),
        "cache_encoding": ", ".join(sorted({layer.encoding for layer in layers})),
        "layer_names": _digest(canonical([layer.name for layer in layers])),
    }
    nested = ("attention", "cache", "groups", "models")
    values |= {name: value for name, value in engine.items() if name not in nested}
    values |= engine["cache"] | engine["attention"]
    for prefix, model in zip(("", "draft_"), engine["models"], strict=False):
        model = model | {"config": json.loads(model["config"])}
        values |= {prefix + name: value for name, value in model.items()}
    fields = list(_flatten(values))
    if len(fields) > MAX_FIELDS:
        fields[MAX_FIELDS - 1 :] = [("others", _digest(canonical(fields[MAX_FIELDS - 1 :])))]
    return dict(fields)


def _flatten(values: dict[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        name = prefix + json.dumps(key)[1:-1]  # The name is escaped, since it will be logged.
        if isinstance(value, dict) and 0 < len(value) <= MAX_ENTRIES:
            yield from _flatten(value, f"{name}.")
        else:
            text = canonical(value)
            yield name[:MAX_CHARS], text if len(text) <= MAX_VALUE_CHARS else _digest(text)


def _digest(text: str) -> str:
    return "#" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
