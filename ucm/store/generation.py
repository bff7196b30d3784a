"""The record of a *generation*, which is all the chunks whose keys are derived from one root."""

from typing import Annotated

import msgspec
from msgspec import Meta

NAME_CHARS = 8  # A generation's name is this many hex digits from the start of its root.
MAX_FIELDS = 512
MAX_CHARS = 120  # This limits both a field's name and its value.
MAX_SHOWN = 12  # One line in the log names at most this many changed fields.

Root = Annotated[str, Meta(pattern="^[0-9a-f]{64}$", max_length=64)]
Text = Annotated[str, Meta(max_length=MAX_CHARS)]


def name_of(root: bytes) -> str:
    """Return the name of the generation that has this root."""
    return root.hex()[:NAME_CHARS]


class Generation(msgspec.Struct):
    """What an engine has told the store about the root that it saves under."""

    # The generation's own root comes first. Its engines read the same KV under the others too.
    roots: Annotated[list[Root], Meta(min_length=1, max_length=32)]
    model: Annotated[str, Meta(max_length=1024)]  # The model's label in its chunks' headers.
    # These are the inputs from which the root was computed, with each value in JSON.
    fields: Annotated[dict[Text, Text], Meta(max_length=MAX_FIELDS)]
    started: float = 0.0  # When an engine last began to use it, in seconds since 1970.

    @property
    def name(self) -> str:
        return name_of(bytes.fromhex(self.roots[0]))

    def is_related(self, other: "Generation") -> bool:
        """Return whether both are of one model. Most changes keep its name or its weights."""
        same_weights = self.fields.get("weights") == other.fields.get("weights")
        return same_weights or self.model == other.model

    def differences(self, earlier: "Generation") -> list[str]:
        """Return the names of the fields that differ between the two generations."""
        names = self.fields.keys() | earlier.fields.keys()
        return sorted(name for name in names if self.fields.get(name) != earlier.fields.get(name))

    def changes(self, earlier: "Generation") -> str:
        """Describe for people what has changed since the `earlier` generation."""
        names = self.differences(earlier)
        # Fields that both have come first, because a new library adds and drops many others.
        names.sort(key=lambda name: name not in self.fields or name not in earlier.fields)
        shown = [
            f"{name} ({earlier.fields.get(name, 'unset')} -> {self.fields.get(name, 'unset')})"
            for name in names[:MAX_SHOWN]
        ]
        if len(names) > MAX_SHOWN:
            shown.append(f"and {len(names) - MAX_SHOWN} more")
        return ", ".join(shown) or "details that its record leaves out"
