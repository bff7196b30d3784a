"""How fast the disk tier wears its drives, in the unit that their makers use."""

import os
import shutil
from collections.abc import Sequence
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import suppress
from typing import NamedTuple

from ucm import runtime
from ucm.settings import format_size
from ucm.store.features.write_budget.budget import DAY
from ucm.store.protocol import StoreStatus

DRIVE_SECONDS = 2.0  # For the drives to tell their size.


class Wear(NamedTuple):
    bytes_per_day: int
    drive_writes_per_day: float | None  # None if the drives cannot be seen from here.

    def __str__(self) -> str:
        writes = self.drive_writes_per_day
        unit = "" if writes is None else f", or {writes:.3g} drive writes"
        return f"{format_size(self.bytes_per_day)} a day{unit}"


def wear_of(per_day: float, folders: Sequence[str]) -> Wear:
    def capacity() -> int:
        return sum({os.stat(f).st_dev: shutil.disk_usage(f).total for f in folders}.values())

    with suppress(OSError, FutureTimeout, ZeroDivisionError):
        return Wear(round(per_day), per_day / runtime.spawn(capacity).result(DRIVE_SECONDS))
    return Wear(round(per_day), None)


def wear_by(status: StoreStatus) -> dict[str, Wear]:
    """The `rate` since the store began, and its `budget`, as far as it has them."""
    if not (disk := status.tiers.get("disk")):
        return {}
    written = status.totals.get("tier_bytes disk write", 0)
    amounts = {"rate": written * DAY / max(status.uptime_seconds, 1), "budget": disk.write_budget}
    return {name: wear_of(n, status.folders) for name, n in amounts.items() if n is not None}


def describe(wear: dict[str, Wear]) -> str:
    budget = f"the budget is {wear['budget']}" if "budget" in wear else "there is no budget"
    return f"writes {wear['rate']}; {budget}"
