"""The sizes and shares that a running store can be given anew, by `ucm resize`."""

from collections.abc import Iterable
from dataclasses import replace

from msgspec.structs import asdict

from ucm.settings import format_size
from ucm.store import messages
from ucm.store.config import PIN_SHARE, Tiers
from ucm.store.core.memory.pool import Pool
from ucm.store.features.resize.shrinker import Resizer


def resized(tiers: Tiers, call: messages.Resize) -> Tiers:
    return replace(tiers, **{k: v for k, v in asdict(call).items() if v is not None})


def refusal(
    tiers: Tiers, call: messages.Resize, pool: Pool, resizer: Resizer, engines: Iterable[float]
) -> str:
    """Why nothing will change, or "". `engines` has the time at which each one joined."""
    if not tiers.disk_path and (call.disk_size or call.disk_writes_per_day):
        return "it has no disk tier"
    if call.cpu_size is None:
        return ""
    if call.cpu_size > max(pool.mapped, tiers.cpu_size):
        return f"its pool cannot grow past the {format_size(pool.mapped)} that it began with"
    if tiers.pin_size > call.cpu_size * PIN_SHARE:
        return (
            f"its pin_size, {format_size(tiers.pin_size)}, would be more than a fifth of the pool"
        )
    if call.cpu_size > tiers.cpu_size:
        if resizer.busy:
            return "its pool is still shrinking"
        # A device goes on copying to and from the pages that it was given at first.
        if resizer.freed_at is not None and any(joined <= resizer.freed_at for joined in engines):
            return "its pool can grow again only when the engines from before it shrank have ended"
    return ""
