"""What a client asks of the cache, in its request's `kv_transfer_params`."""

import re
from typing import Any, NamedTuple

from ucm.connector.keys.extra_keys import UNLIMITED
from ucm.monitor import Monitor


class RequestParams(NamedTuple):
    max_load_tokens: int = UNLIMITED  # Beyond those on the device.
    max_offload_tokens: int = UNLIMITED  # From the start.
    pin_seconds: int = 0


def read_params(params: Any, monitor: Monitor) -> RequestParams:
    wishes = {}
    for name in RequestParams._fields if isinstance(params, dict) else ():
        value = params.get(name)
        if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,18}\s*", value):
            value = int(value)
        # Some routers turn whole numbers into floats.
        if type(value) in (int, float) and value >= 0:
            wishes[name] = int(min(value, UNLIMITED))
        elif value is not None:
            monitor.note("bad_params", f"ignores a request's {name}: it is no number from 0 up")
    return RequestParams(**wishes)
