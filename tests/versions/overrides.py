"""vLLM's base classes of the connector, and the public names that UCM defines on top of them."""

from ucm.connector import UCMConnector

BASES = [base for base in UCMConnector.__mro__ if base.__module__.startswith("vllm.")]


OURS = {
    name
    for kind in UCMConnector.__mro__
    for name in vars(kind)
    if kind.__module__.startswith("ucm.") and not name.startswith("_")
}
