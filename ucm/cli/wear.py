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

DRIVE_SECONDS = 2.0  # The drives get this long to tell their size.


class Wear(NamedTuple):
    """A rate of writes. One drive write is as many bytes as the drives hold together."""

    bytes_per_day: int
    drive_writes_per_day: float | None  # This is None if the drives cannot be seen from here.

    def __str__(self) -> str:
        text = f"{format_size(self.bytes_per_day)} a day"
        if self.drive_writes_per_day is not None:
            text += f", or {self.drive_writes_per_day:.3g} drive writes"
        return text


def wear_of(per_day: float, folders: Sequence[str]) -> Wear:
    """The wear that `per_day` bytes cause on the drives that hold `folders`."""

    def capacity() -> int:
        by_device = {os.stat(folder).st_dev: shutil.disk_usage(folder).total for folder in folders}
        return sum(by_device.values())

    with suppress(OSError, FutureTimeout, ZeroDivisionError):
        return Wear(round(per_day), per_day / runtime.spawn(capacity).result(DRIVE_SECONDS))
    return Wear(round(per_day), None)


def wear_by(status: StoreStatus) -> dict[str, Wear]:
    """A store's wear: under "rate" its average so far, and under "budget" its limit, if it has one.

    The result is empty for a store without a disk tier.
    """
    disk = status.tiers.get("disk")
    if not disk:
        return {}
    written = status.totals.get(("tier_bytes", "disk", "write"), 0)
    wear = {"rate": wear_of(written * DAY / max(status.uptime_seconds, 1), status.folders)}
    if disk.write_budget is not None:
        wear["budget"] = wear_of(disk.write_budget, status.folders)
    return wear


def describe(wear: dict[str, Wear]) -> str:
    """The result of `wear_by` as text."""
    budget = f"the budget is {wear['budget']}" if "budget" in wear else "there is no budget"
    return f"writes {wear['rate']}; {budget}"
