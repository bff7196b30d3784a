"""What a client asks of the cache, in its request's `kv_transfer_params`."""

import re
from typing import NamedTuple

from ucm.connector.keys.extra_keys import UNLIMITED
from ucm.monitor import Monitor


class RequestParams(NamedTuple):
    """The entries of `kv_transfer_params` that are whole numbers."""

    max_load_tokens: int = UNLIMITED  # This is counted from the end of vLLM's own hit.
    max_offload_tokens: int = UNLIMITED  # This is counted from the start of the prompt.
    pin_seconds: int = 0  # The prompt's chunks are to stay in memory for this long.
    explain: int = 0  # Whether the reply is to tell of its hit and its miss.


def read_params(given: object, monitor: Monitor) -> RequestParams:
    """Read what a client has `given`. A bad value is counted as a fault, and never raises."""
    if not isinstance(given, dict):
        return RequestParams()
    params = {}
    for name in RequestParams._fields:
        value = given.get(name)
        if name == "explain" and isinstance(value, str | bool):
            value = {"true": 1, "false": 0}.get(str(value).strip().lower(), value)
        if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,18}\s*", value):
            value = int(value)
        # Some routers turn whole numbers into floats.
        if isinstance(value, int | float) and not isinstance(value, bool) and value >= 0:
            params[name] = int(min(value, UNLIMITED))
        elif value is not None and name == "max_offload_tokens":
            # Whoever sets this wants less stored, and may have meant that nothing is.
            params[name] = 0
            monitor.note(
                "bad_params", f"stores nothing of a request: its {name} is no number from 0 up"
            )
        elif value is not None:
            kind = "neither true nor false" if name == "explain" else "no number from 0 up"
            monitor.note("bad_params", f"ignores a request's {name}: it is {kind}")
    return RequestParams(**params)
