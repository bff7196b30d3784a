"""Tells an operator what would raise a store's hit rate most."""

from collections.abc import Callable

from ucm.metrics import Cause, MissReason, format_counts
from ucm.monitor import labelled
from ucm.settings import format_size
from ucm.store.protocol import StoreStatus

NOTABLE_SHARE = 0.05  # A kind of miss gets advice if it has this share of the asked tokens.
NOTABLE_GAIN = 0.02  # A larger tier is recommended if it would raise the hit rate by this much.
SIZE_SETTINGS = {"memory": "cpu_size", "disk": "disk_size"}

# These kinds of miss always get the same advice. Each text goes on from "N% of the tokens ...".
FIXED_ADVICE = {
    Cause.IN_PROGRESS.value: (
        "were still being computed for another request: send one request with a new prefix first, "
        "and the others once it has its first token."
    ),
    MissReason.UNREADABLE.value: "could not be read: run `ucm verify`, and check the drive.",
    MissReason.SLOW.value: (
        "were quicker to recompute than to load: raise cpu_size, or time the tiers with "
        "`ucm bench store`."
    ),
    MissReason.TOO_LARGE.value: (
        "belonged to hits that did not fit into memory: raise cpu_size, or set vLLM's "
        "kv_load_failure_policy to recompute."
    ),
    MissReason.UNAVAILABLE.value: "came while UCM was not ready, or a tier was down: see the log.",
    MissReason.PAUSED.value: "came while loads were paused, which `ucm resume` ends.",
    MissReason.UNKEYABLE.value: (
        "had weights, an adapter or media that UCM could not identify: the log says which."
    ),
}


def missed_by_kind(status: StoreStatus) -> dict[str, int]:
    """The missed tokens by reason, largest first. The absent ones go by their cause, if known."""
    missed = labelled(status.totals, "missed_tokens")
    causes = labelled(status.totals, "absent_tokens")
    absent = MissReason.ABSENT.value
    missed[absent] = missed.get(absent, 0) - sum(causes.values())
    by_size = sorted((missed | causes).items(), key=lambda item: -item[1])
    return {kind: tokens for kind, tokens in by_size if tokens > 0}


def advise(status: StoreStatus) -> str | None:
    """Return a sentence about the largest kind of miss that could be avoided.

    There is none before the first lookup.
    """
    asked = status.totals.get(("asked_tokens",), 0)
    if not asked:
        return None
    for kind, tokens in missed_by_kind(status).items():
        if tokens < NOTABLE_SHARE * asked:
            break
        remedy = _REMEDIES[kind](status) if kind in _REMEDIES else FIXED_ADVICE.get(kind)
        if remedy:
            return f"{tokens / asked:.0%} of the tokens that UCM was asked for {remedy}"
    return "Nothing to change: few of the misses could have been hits."


def _for_evicted(status: StoreStatus) -> str:
    # A chunk is lost when the last tier that has a size evicts it.
    name = "disk" if "disk" in status.tiers else "memory"
    setting = SIZE_SETTINGS[name]
    rates = status.estimated_hit_rates.get(name, {})
    for times in ("2", "4"):
        if times in rates and rates[times] - rates.get("1", 1.0) >= NOTABLE_GAIN:
            size = format_size(int(times) * (status.tiers[name].capacity or 0))
            return (
                f"had been evicted: with a {setting} of {size}, about {rates[times]:.0%} would hit."
            )
    return f"had been evicted, cleared or expired: a larger {setting} keeps chunks for longer."


def _for_changed_prefix(status: StoreStatus) -> str | None:
    worst = max(status.divergences, key=lambda each: each.repeated_tokens, default=None)
    # A new question after a shared system prompt is a changed prefix too, and nothing can mend it.
    if not worst or worst.repeated_tokens < worst.missed_tokens / 2:
        return None
    return (
        f"followed a change near token {worst.position:,}, and most had been sent before: move "
        "what varies, such as a date, to the prompt's end, and keep documents in one order."
    )


def _for_not_saved(status: StoreStatus) -> str:
    reasons = labelled(status.totals, "unsaved_requests")
    if not reasons:
        return "had been computed but not saved, by an engine or a store that has ended since."
    return f"had been computed but not saved; such requests, by reason: {format_counts(reasons)}."


_REMEDIES: dict[str, Callable[[StoreStatus], str | None]] = {
    Cause.EVICTED.value: _for_evicted,
    Cause.CHANGED_PREFIX.value: _for_changed_prefix,
    Cause.NOT_SAVED.value: _for_not_saved,
}
