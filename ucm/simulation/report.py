"""A replay's results, as a table, as JSON and as a plot."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from ucm.output import GOOD, TITLE, WARNING, Part, Styled, Table
from ucm.settings import format_size
from ucm.simulation.policies import UCM
from ucm.simulation.recommendation import Recommendation
from ucm.simulation.replay import ReplayResult
from ucm.simulation.requests import Trace


def format_capacity(blocks: int, trace: Trace) -> str:
    """A capacity as text: in bytes if the size of the trace's blocks is known."""
    return format_size(blocks * trace.block_bytes) if trace.block_bytes else f"{blocks:,} blocks"


def describe(
    rows: Sequence[ReplayResult], trace: Trace, recommendation: Recommendation | None
) -> Iterator[Part]:
    """All that the command prints."""
    about = f"{len(trace.requests):,} requests, with blocks of {trace.block_tokens:,} tokens"
    if trace.block_bytes:
        about += f", at {format_size(trace.block_bytes // trace.block_tokens)} a token"
    yield Styled(f"Share of prompt tokens that hit, in {about}", TITLE)
    yield ""
    yield _table(rows, trace)
    if rows[0].device_blocks and not rows[0].disk_blocks:
        yield ""
        yield "UCM reads back from a disk what the device evicts. Hits on that disk are left out."
    if recommendation:
        yield ""
        yield from _advise(recommendation, trace)


def _advise(found: Recommendation, trace: Trace) -> Iterator[Part]:
    unlimited = f"unlimited room, {found.unlimited_hit_rate:.1%}"
    if not found.blocks:
        rates = f"without UCM, {found.hit_rate:.1%} of tokens hit, and with {unlimited}"
        yield Styled(f"No size helps this traffic: {rates}.", WARNING)
        return
    size = format_size(found.size) if found.size else f"{found.blocks:,} blocks"
    yield Styled(f"Recommended: {size} for the largest tier, which is usually the disk.", GOOD)
    yield f"With that, {found.hit_rate:.1%} of tokens hit, and with {unlimited}."
    least_memory = format_capacity(found.least_memory_blocks, trace)
    yield f"Give memory at least {least_memory}, so that the longest prompt loads whole."
    if not trace.block_bytes:
        yield "Add --model or --bytes-per-token to get these sizes in bytes."


def _table(rows: Sequence[ReplayResult], trace: Trace) -> Table:
    """One line for each pair of capacities, with a column for each policy."""
    lines: list[dict[str, str]] = []
    for (blocks, disk_blocks), group in groupby(rows, lambda row: (row.blocks, row.disk_blocks)):
        if trace.block_bytes:
            line = {"cpu_size": format_capacity(blocks, trace)}
        else:
            line = {"blocks": f"{blocks:,}"}
        line["tokens"] = f"{blocks * trace.block_tokens:,}"
        if disk_blocks and trace.block_bytes:
            line["disk_size"] = format_capacity(disk_blocks, trace)
        elif disk_blocks:
            line["disk blocks"] = f"{disk_blocks:,}"
        policies = {row.policy: row for row in group}
        if rows[0].device_blocks:
            line["device alone"] = f"{rows[0].device_hit_rate:.1%}"
        line |= {name: f"{row.hit_rate:.1%}" for name, row in policies.items()}
        if disk_blocks and UCM in policies:
            line["ucm without disk hits"] = f"{policies[UCM].memory_hit_rate:.1%}"
            line["ucm's disk writes"] = format_capacity(round(policies[UCM].disk_writes), trace)
        lines.append(line)
    headings = list(lines[0])
    return Table([list(line.values()) for line in lines], headings, right=range(len(headings)))


def write_json(
    rows: Sequence[ReplayResult], trace: Trace, recommendation: Recommendation | None, path: Path
) -> None:
    """A field is there only if it is known, such as a disk's if one was replayed."""
    fields = ["blocks", "policy", "hit_rate"]
    if rows[0].disk_blocks:
        fields += ["disk_blocks", "memory_hit_rate", "disk_writes"]
    if rows[0].device_blocks:
        fields += ["device_blocks", "device_hit_rate"]
    listed = [{name: getattr(row, name) for name in fields} for row in rows]
    for entry, row in zip(listed, rows, strict=True):
        if trace.block_bytes:
            entry["cpu_size"] = row.blocks * trace.block_bytes
        if trace.block_bytes and row.disk_blocks:
            entry["disk_size"] = row.disk_blocks * trace.block_bytes
        if recommendation:  # The file is a list of rows, so each row has this.
            entry["recommended"] = recommendation._asdict()
    path.write_text(json.dumps(listed, indent=1) + "\n")


def write_plot(rows: Sequence[ReplayResult], trace: Trace, path: Path) -> None:
    """Plot the hit rates against the disk's capacity if that varies, and else against memory's."""
    from matplotlib.figure import Figure

    by_disk = len({row.disk_blocks for row in rows}) > 1
    curves: dict[str, dict[float, float]] = {}
    for row in rows:
        memory = format_capacity(row.blocks, trace)
        name = f"{row.policy}, {memory} in memory" if by_disk else row.policy
        blocks = row.disk_blocks if by_disk else row.blocks
        capacity = blocks * trace.block_bytes / (1 << 30) if trace.block_bytes else blocks
        curves.setdefault(name, {})[capacity] = row.hit_rate
    figure = Figure((6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), "o-", label=name)
    tier = "Disk" if by_disk else "Memory"
    unit = "GiB" if trace.block_bytes else f"blocks of {trace.block_tokens} tokens"
    axes.set(xscale="log", xlabel=f"{tier}, in {unit}")
    axes.set(ylabel="Prompt tokens that hit", ylim=(0, None))
    axes.legend()
    figure.savefig(path)
