"""The earlier generation that an operator has named, and how far comparisons have borne it out."""

import logging

from ucm.connector.keys.manager import KeyManager, OtherRoot
from ucm.connector.scheduler.state import RequestState
from ucm.monitor import Monitor
from ucm.store.features.generations.record import Generation

log = logging.getLogger("vllm.ucm")

# Where one of these fields differs, no comparison can show that two generations have the same KV: a
# light fine-tune could pass for rounding, and the others keep chunks apart on purpose or by shape.
FIXED = {"weights", "quantization", "namespace", "chunk_tokens", "lookahead", "cache_shapes"}
FIXED_GROUPS = ("variables.", "replaced_models.")  # The same holds for all fields under these.
# An upgrade changes these, and adds or drops other fields. If any other has a new value, its effect
# could pass for rounding too, so then chunks must be equal to the bit.
UPGRADED = {"vllm", "cache_encoding", "layer_names"}

Kind = tuple[bool, bool]  # Of a request: whether it has an adapter, and media.


class EarlierGeneration:
    def __init__(self, name: str, keys: KeyManager, monitor: Monitor) -> None:
        self._name, self._keys, self._monitor = name, keys, monitor
        self.may_round = False  # Whether its chunks may differ from recomputed ones by rounding.
        self._own: Generation | None = None  # That it stands in for, until it is dropped.
        self._roots: list[OtherRoot] = []
        self._compared: dict[tuple[OtherRoot, Kind], int] = {}  # The furthest token.

    def __contains__(self, root: OtherRoot | None) -> bool:
        return root in self._roots

    @property
    def roots(self) -> list[OtherRoot]:
        """Those to look under. There are none once the engine has new keys, as for new weights."""
        root = self._keys.root
        return self._roots if self._own and root and root.hex() == self._own.roots[0] else []

    @property
    def was_served(self) -> bool:
        return bool(self._compared)

    def find(self, own: Generation, related: list[Generation] | None) -> None:
        named = next((each for each in related or () if each.name == self._name), None)
        if related is None:
            return self._refuse("its store keeps no records of generations")
        if self._name == own.name:
            return log.info("UCM has no use for earlier_generation: %s is its own", own.name)
        if not named:
            return self._refuse("its store has no record of it for this model; see `ucm ls`")
        differences = set(own.differences(named))
        fixed = sorted(
            name for name in differences if name in FIXED or name.startswith(FIXED_GROUPS)
        )
        if fixed:
            return self._refuse(f"it differs in {', '.join(fixed)}")
        self.may_round = differences & own.fields.keys() & named.fields.keys() <= UPGRADED
        roots = [root for root in named.roots if root not in own.roots]
        self._own, self._roots = own, [OtherRoot(bytes.fromhex(root)) for root in roots]
        log.info(
            "UCM will serve generation %s once its chunks have matched recomputed ones, %s",
            self._name,
            "within rounding" if self.may_round else "to the bit",
        )

    def is_proven(self, root: OtherRoot, state: RequestState, end: int) -> bool:
        """Only as far as it was compared: a change of RoPE, say, may show late in a prompt."""
        return bool(self.roots) and end <= self._compared.get((root, _kind(state)), 0)

    def prove(self, root: OtherRoot, state: RequestState, end: int) -> None:
        """A request's chunks up to `end` have matched, in every cache group."""
        if not self.roots:
            return
        if not self._compared:
            log.info("UCM serves generation %s: its chunks match recomputed ones", self._name)
        place = (root, _kind(state))
        self._compared[place] = max(self._compared.get(place, 0), end)

    def drop(self) -> None:
        if self._own:
            own, self._own = self._own, None
            copies = f"; `ucm clear --generation {own.name}` deletes what was built on it"
            self._refuse(f"a chunk differs from a recomputed one{copies * self.was_served}")

    def _refuse(self, reason: str) -> None:
        self._monitor.note("dropped_generations", f"drops generation {self._name}: {reason}")


def _kind(state: RequestState) -> Kind:
    extra_keys = state.extra_keys.result()
    return bool(extra_keys.adapter_name), bool(extra_keys.media_names)
