"""What a benchmark has measured, as a table, as JSON and as a plot."""

import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Contestants = Mapping[str, Callable[[], object]]


class BenchmarkError(RuntimeError):
    pass


@dataclass
class Group:
    """Contestants that did the same work. The first is the yardstick."""

    title: str
    unit: str  # A rate ends in "/s".
    samples: dict[str, list[float]] = field(default_factory=dict)

    def add(self, name: str, value: float) -> None:
        self.samples.setdefault(name, []).append(value)

    def median(self, name: str) -> float:
        return statistics.median(self.samples[name])

    def summary(self, name: str) -> dict[str, float]:
        """`p99` is on the slow side, and `spread` is the range of the middle half."""
        values = sorted(self.samples[name], reverse=self.unit.endswith("/s"))
        median, count = self.median(name), len(values)
        middle_half = abs(values[(3 * count) // 4] - values[count // 4])
        yardstick = self.median(next(iter(self.samples)))
        return {
            "median": median,
            "p99": values[math.ceil(0.99 * count) - 1],
            "spread": middle_half / abs(median) if median else 0.0,
            "ratio": median / yardstick if yardstick else 0.0,
        }


@dataclass
class Results:
    title: str
    groups: list[Group] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def group(self, title: str, unit: str) -> Group:
        self.groups.append(Group(title, unit))
        return self.groups[-1]

    def table(self) -> str:
        lines = [self.title]
        for group in self.groups:
            heading = f"{group.title}, {group.unit}"
            lines += ["", f"{heading:56}{'median':>9}{'p99':>9}{'spread':>8}{'ratio':>8}"]
            for name in group.samples:
                median, p99, spread, ratio = group.summary(name).values()
                lines.append(f"  {name:54}{median:9.4g}{p99:9.4g}{spread:8.0%}{ratio:8.3g}")
        return "\n".join([*lines, "", *self.notes]).rstrip()

    def write_json(self, path: Path) -> None:
        rows: list[dict[str, Any]] = [
            {"group": g.title, "unit": g.unit, "name": name, **g.summary(name), "samples": samples}
            for g in self.groups
            for name, samples in g.samples.items()
        ]
        whole = {"title": self.title, "results": rows, "notes": self.notes}
        path.write_text(json.dumps(whole, indent=1) + "\n")

    def write_plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        heights = [len(group.samples) + 2 for group in self.groups]
        figure = Figure((8, 0.26 * sum(heights) + 0.5), layout="constrained")
        figure.suptitle(self.title, parse_math=False)
        rows = figure.subplots(len(heights), squeeze=False, height_ratios=heights)
        for (axes,), group in zip(rows, self.groups, strict=True):
            names = list(group.samples)
            bars = axes.barh(names, list(map(group.median, names)), color="lightsteelblue")
            for name, samples in group.samples.items():
                axes.plot(samples, [name] * len(samples), "k|")
            axes.bar_label(bars, fmt="%.3g", label_type="center")
            axes.set_title(f"{group.title}, {group.unit}", loc="left", fontsize="medium")
            axes.invert_yaxis()
        figure.savefig(path)


def race(group: Group, contestants: Contestants, rounds: int, size: int) -> None:
    """In turns, after one round that does not count. Each moves `size` bytes."""
    for number in range(rounds + 1):
        for name, contestant in contestants.items():
            began = time.perf_counter()
            contestant()
            if number:
                group.add(name, size / (time.perf_counter() - began) / 1e9)


def say(message: str) -> None:
    print(f"  {message}", file=sys.stderr, flush=True)
