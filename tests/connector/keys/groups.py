"""A cache group for the tests that describe an engine."""

from ucm.connector.layout.groups import Group, Layer

GROUP = Group(16, 16, (Layer("layers.0", 2, 256, "torch.bfloat16", "plain FLASH_ATTN"),))
