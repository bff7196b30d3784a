"""The earlier generation that an operator has named, and how far comparisons have borne it out."""

import logging

from ucm.connector.keys.manager import KeyManager, OtherRoot
from ucm.connector.scheduler.state import RequestState
from ucm.monitor import Monitor
from ucm.store.generation import Generation

log = logging.getLogger("vllm.ucm")

# Where one of these fields differs, no comparison can show that two generations have the same KV: a
# light fine-tune could pass for rounding, and the others keep chunks apart on purpose or by shape.
FIXED = {"weights", "quantization", "namespace", "chunk_tokens", "lookahead", "cache_shapes"}
FIXED_GROUPS = ("variables.", "replaced_models.")  # The same holds for all fields under these.
# An upgrade changes these, and adds or drops other fields. If any other has a new value, its effect
# could pass for rounding too, so then chunks must be equal to the bit.
UPGRADED = {"vllm", "cache_encoding", "layer_names"}

RequestKind = tuple[bool, bool]  # Whether a request has an adapter, and whether it has media.


class EarlierGeneration:
    """The generation with the `name` that the setting `earlier_generation` gives."""

    def __init__(self, name: str, keys: KeyManager, monitor: Monitor) -> None:
        self._name = name
        self._keys = keys
        self._monitor = monitor
        self.may_round = False  # Whether its chunks may differ from recomputed ones by rounding.
        # The engine's own generation. It is set only while the earlier one is in use.
        self._own: Generation | None = None
        self._roots: list[OtherRoot] = []
        # The furthest token up to which chunks have matched, by root and kind of request.
        self._compared: dict[tuple[bytes, RequestKind], int] = {}

    def __contains__(self, root: bytes) -> bool:
        """Whether this is one of the generation's roots, even after it has been dropped."""
        return any(each.root == root for each in self._roots)

    @property
    def roots(self) -> list[OtherRoot]:
        """The roots to look under. There are none once the engine has new keys."""
        root = self._keys.root
        return self._roots if self._own and root and root.hex() == self._own.roots[0] else []

    @property
    def was_served(self) -> bool:
        return bool(self._compared)

    def find(self, own: Generation, related: list[Generation] | None) -> None:
        """Take the generation into use if it is among the store's records, and can be trusted.

        `related` has the model's other generations, or is None if the store could not tell.
        """
        named = next((each for each in related or () if each.name == self._name), None)
        if related is None:
            self._refuse("its store keeps no records of generations")
            return
        if self._name == own.name:
            log.info("UCM has no use for earlier_generation: %s is its own", own.name)
            return
        if not named:
            self._refuse("its store has no record of it for this model; see `ucm ls`")
            return
        differences = set(own.differences(named))
        fixed = sorted(
            name for name in differences if name in FIXED or name.startswith(FIXED_GROUPS)
        )
        if fixed:
            self._refuse(f"it differs in {', '.join(fixed)}")
            return
        changed = differences & own.fields.keys() & named.fields.keys()
        self.may_round = changed <= UPGRADED
        roots = [root for root in named.roots if root not in own.roots]
        self._own = own
        self._roots = [OtherRoot(bytes.fromhex(root)) for root in roots]
        log.info(
            "UCM will serve generation %s once its chunks have matched recomputed ones, %s",
            self._name,
            "within rounding" if self.may_round else "to the bit",
        )

    def is_proven(self, root: bytes, state: RequestState, end: int) -> bool:
        """Whether such a request may be served this root's chunks up to the token `end`.

        Chunks are served only as far as others were compared, because a change of RoPE, say, may
        show only late in a prompt.
        """
        return bool(self.roots) and end <= self._compared.get((root, _kind(state)), 0)

    def prove(self, root: bytes, state: RequestState, end: int) -> None:
        """Record that a request's chunks up to `end` have matched, in every cache group."""
        if not self.roots:
            return
        if not self._compared:
            log.info("UCM serves generation %s: its chunks match recomputed ones", self._name)
        place = (root, _kind(state))
        self._compared[place] = max(self._compared.get(place, 0), end)

    def drop(self) -> None:
        """Stop using the generation, because a chunk has differed from a recomputed one."""
        own = self._own
        if not own:
            return
        self._own = None
        reason = "a chunk differs from a recomputed one"
        if self.was_served:
            reason += f"; `ucm clear --generation {own.name}` deletes what was built on it"
        self._refuse(reason)

    def _refuse(self, reason: str) -> None:
        self._monitor.note("dropped_generations", f"drops generation {self._name}: {reason}")


def _kind(state: RequestState) -> RequestKind:
    extra_keys = state.extra_keys.result()
    return bool(extra_keys.adapter_name), bool(extra_keys.media_names)
