"""A replay's results, as a table, as JSON and as a plot."""

import json
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from ucm import output
from ucm.settings import format_size
from ucm.simulation.policies import UCM
from ucm.simulation.replay import ReplayResult
from ucm.simulation.requests import Trace


def table(rows: Sequence[ReplayResult], trace: Trace) -> str:
    """One line for each pair of capacities, with a column for each policy."""
    lines: list[dict[str, str]] = []
    for (blocks, disk_blocks), group in groupby(rows, lambda row: (row.blocks, row.disk_blocks)):
        line = {"blocks": f"{blocks:,}", "tokens": f"{blocks * trace.block_tokens:,}"}
        if trace.block_bytes:
            line["cpu_size"] = format_size(blocks * trace.block_bytes)
        if disk_blocks:
            line["disk blocks"] = f"{disk_blocks:,}"
        if disk_blocks and trace.block_bytes:
            line["disk_size"] = format_size(disk_blocks * trace.block_bytes)
        policies = {row.policy: row for row in group}
        if rows[0].device_blocks:
            line["device alone"] = f"{rows[0].device_hit_rate:.3f}"
        line |= {name: f"{row.hit_rate:.3f}" for name, row in policies.items()}
        if disk_blocks and UCM in policies:
            line["ucm without disk hits"] = f"{policies[UCM].memory_hit_rate:.3f}"
            line["ucm's disk writes"] = f"{policies[UCM].disk_writes:,.0f}"
        lines.append(line)
    cells = [list(lines[0]), *(list(line.values()) for line in lines)]
    return "\n".join(output.table(cells, right=range(len(lines[0]))))


def write_json(rows: Sequence[ReplayResult], path: Path) -> None:
    """The fields for a disk or a device are there only if one was replayed."""
    fields = ["blocks", "policy", "hit_rate"]
    if rows[0].disk_blocks:
        fields += ["disk_blocks", "memory_hit_rate", "disk_writes"]
    if rows[0].device_blocks:
        fields += ["device_blocks", "device_hit_rate"]
    listed = [{name: getattr(row, name) for name in fields} for row in rows]
    path.write_text(json.dumps(listed, indent=1) + "\n")


def write_plot(rows: Sequence[ReplayResult], trace: Trace, path: Path) -> None:
    """Plot the hit rates against the disk's capacity if that varies, and else against memory's."""
    from matplotlib.figure import Figure

    by_disk = len({row.disk_blocks for row in rows}) > 1
    curves: dict[str, dict[int, float]] = {}
    for row in rows:
        name = f"{row.policy}, {row.blocks:,} in memory" if by_disk else row.policy
        curves.setdefault(name, {})[row.disk_blocks if by_disk else row.blocks] = row.hit_rate
    figure = Figure((6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), "o-", label=name)
    tier = "Disk" if by_disk else "Memory"
    axes.set(xscale="log", xlabel=f"{tier}, in blocks of {trace.block_tokens} tokens")
    axes.set(ylabel="Prompt tokens that hit", ylim=(0, None))
    axes.legend()
    figure.savefig(path)
