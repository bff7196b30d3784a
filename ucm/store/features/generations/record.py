"""A *generation* is all chunks whose keys start from one root. This is what is known of it."""

from typing import Annotated

import msgspec
from msgspec import Meta

NAME_CHARS = 8  # A generation goes by the start of its root, in hex.
MAX_FIELDS = 512
MAX_CHARS = 120  # Of a field's name, and of its value.
MAX_SHOWN = 12  # Fields that one line names.

Root = Annotated[str, Meta(pattern="^[0-9a-f]{64}$", max_length=64)]
Text = Annotated[str, Meta(max_length=MAX_CHARS)]


def name_of(root: bytes) -> str:
    return root.hex()[:NAME_CHARS]


class Generation(msgspec.Struct):
    # Its own, and then those under which its engines read the same KV.
    roots: Annotated[list[Root], Meta(min_length=1, max_length=32)]
    model: Annotated[str, Meta(max_length=1024)]  # As in its chunks' headers.
    fields: Annotated[dict[Text, Text], Meta(max_length=MAX_FIELDS)]  # Of the root; values in JSON.
    started: float = 0.0  # When an engine last began to use it, in seconds since 1970.

    @property
    def name(self) -> str:
        return name_of(bytes.fromhex(self.roots[0]))

    def is_related(self, other: "Generation") -> bool:
        """A model keeps either its name or its weights, through most changes."""
        same_weights = self.fields.get("weights") == other.fields.get("weights")
        return same_weights or self.model == other.model

    def differences(self, earlier: "Generation") -> list[str]:
        """The names of the fields that differ."""
        names = self.fields.keys() | earlier.fields.keys()
        return sorted(name for name in names if self.fields.get(name) != earlier.fields.get(name))

    def changes(self, earlier: "Generation") -> str:
        """For people. Fields that both have come first: a new library adds and drops many."""
        names = self.differences(earlier)
        names.sort(key=lambda name: name not in self.fields or name not in earlier.fields)
        shown = [
            f"{name} ({earlier.fields.get(name, 'unset')} -> {self.fields.get(name, 'unset')})"
            for name in names[:MAX_SHOWN]
        ]
        shown += [f"and {len(names) - MAX_SHOWN} more"] * (len(names) > MAX_SHOWN)
        return ", ".join(shown) or "details that its record leaves out"
