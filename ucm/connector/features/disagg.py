"""Disaggregated prefill: what a prefiller's reply tells the decoder, by way of the router.

Keys come from content, so the decoder needs to know only how far to wait for chunks. Any client can
forge that, and gains nothing but a wait for its own request.
"""

import re
import secrets
from itertools import islice

from ucm.monitor import Monitor

_NAME = re.compile(r"ucm_[0-9a-f]{8}")
_PROMISE = re.compile(r"([0-9a-f]{8}):([0-9]{1,9})")  # The start of the keys' root, and the tokens.
_UCM_ALONE = "ucm_alone"  # Says that the prefiller has no other connector.
MAX_ENTRIES = 64  # Of a request's kv_transfer_params, that are searched for promises.


class Handover:
    def __init__(self, role: str, has_others: bool, monitor: Monitor) -> None:
        """With `has_others`, other connectors run beside UCM."""
        self._has_others = has_others
        self.publishes, self._awaits = role == "kv_producer", role == "kv_consumer"
        self.possible = True  # The store's last word on whether saves reach other engines.
        self._monitor = monitor
        self._name = f"ucm_{secrets.token_hex(4)}"  # MultiConnector dies of two equal names.

    def promise(self, root: bytes, tokens: int) -> dict[str, object] | None:
        """For a prefiller's reply. As text, because some routers turn numbers into floats."""
        if not (self.publishes and self.possible):
            return None
        params: dict[str, object] = {self._name: f"{root[:4].hex()}:{tokens}"}
        if not self._has_others:  # Another may give this key too, and MultiConnector would raise.
            # With this, vLLM adds the prefiller's cached tokens, and the decoder reports those.
            params |= {"do_remote_prefill": True, _UCM_ALONE: True}
        return params

    def is_pulled(self, params: object) -> bool:
        """Whether another connector, such as NIXL's, is about to fetch the prompt's KV. A lookup
        would hold that up."""
        if not (self._has_others and isinstance(params, dict)):
            return False
        return bool(params.get("do_remote_prefill")) and not params.get(_UCM_ALONE)

    def promised(self, root: bytes, params: object) -> int:
        """The tokens that a prefiller is publishing for this request."""
        if not self._awaits or not isinstance(params, dict):
            return 0
        entries = islice(params.items(), MAX_ENTRIES)
        texts = [v for k, v in entries if isinstance(v, str) and _NAME.fullmatch(str(k))]
        promises = {match[1]: int(match[2]) for match in map(_PROMISE.fullmatch, texts) if match}
        if promises and root[:4].hex() not in promises:
            self._monitor.note(
                "foreign_handovers",
                "recomputes what a prefiller publishes under other keys: give both the same "
                "weights, vLLM, attention backend, dtypes, chunk_tokens and namespace",
            )
        return promises.get(root[:4].hex(), 0)
