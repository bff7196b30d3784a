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
    """A benchmark cannot run, or a contestant has given a wrong result."""


@dataclass
class Comparison:
    """The samples of contestants that did the same work. The first one is the baseline."""

    title: str
    unit: str  # The unit of a rate ends in "/s".
    samples: dict[str, list[float]] = field(default_factory=dict)  # The key is a contestant's name.

    def add(self, name: str, value: float) -> None:
        self.samples.setdefault(name, []).append(value)

    def median(self, name: str) -> float:
        return statistics.median(self.samples[name])

    def summary(self, name: str) -> dict[str, float]:
        """One contestant's statistics.

        `p99` is on the slow side: high for a time, and low for a rate. `spread` is the range of the
        middle half of the samples, over their median. `ratio` is the median over the baseline's.
        """
        values = sorted(self.samples[name], reverse=self.unit.endswith("/s"))
        median = self.median(name)
        count = len(values)
        middle_half = abs(values[(3 * count) // 4] - values[count // 4])
        baseline = self.median(next(iter(self.samples)))
        return {
            "median": median,
            "p99": values[math.ceil(0.99 * count) - 1],
            "spread": middle_half / abs(median) if median else 0.0,
            "ratio": median / baseline if baseline else 0.0,
        }


@dataclass
class Results:
    """All the comparisons of one run, and the notes that are printed below them."""

    title: str
    groups: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def group(self, title: str, unit: str) -> Comparison:
        """Add an empty comparison, and return it."""
        self.groups.append(Comparison(title, unit))
        return self.groups[-1]

    def table(self) -> str:
        """The results as text. A bare GPU host prints this too, so it does without rich."""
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
            {
                "group": group.title,
                "unit": group.unit,
                "name": name,
                **group.summary(name),
                "samples": samples,
            }
            for group in self.groups
            for name, samples in group.samples.items()
        ]
        whole = {"title": self.title, "results": rows, "notes": self.notes}
        path.write_text(json.dumps(whole, indent=1) + "\n")

    def write_plot(self, path: Path) -> None:
        """Draw a bar for each median, with a tick for each sample."""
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


def race(group: Comparison, contestants: Contestants, rounds: int, size: int) -> None:
    """Time the contestants in turns, and add their speeds in GB/s to `group`.

    Each call moves `size` bytes. A round for warming up comes first, and does not count.
    """
    for number in range(rounds + 1):
        for name, contestant in contestants.items():
            began = time.perf_counter()
            contestant()
            if number:
                group.add(name, size / (time.perf_counter() - began) / 1e9)


def say(message: str) -> None:
    """Tell the user on stderr what a long run is doing."""
    print(f"  {message}", file=sys.stderr, flush=True)
