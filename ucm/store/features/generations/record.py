"""The former place of `ucm.store.generation`. Delete this once nothing imports it."""

from ucm.store.generation import MAX_CHARS, MAX_FIELDS, NAME_CHARS, Generation, name_of

__all__ = ["MAX_CHARS", "MAX_FIELDS", "NAME_CHARS", "Generation", "name_of"]
