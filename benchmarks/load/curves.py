"""What each contestant did at each request rate, as a table, as JSON and as a plot."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from ucm.bench.results import Results

# By its name in the JSON: a figure's heading in the table, and its title in the plot.
FIGURES = {
    "first_token_p50_ms": ("first p50", "First token, p50, ms"),
    "first_token_p99_ms": ("first p99", "First token, p99, ms"),
    "within_goal_per_second": ("in goal/s", "Requests a second within the goal"),
    "between_tokens_p50_ms": ("between p50", "Between tokens, p50, ms"),
    "between_tokens_p99_ms": ("between p99", "Between tokens, p99, ms"),
    "loaded_percent": ("% loaded", "Prompt tokens that the connector loaded, %"),
    "computed_percent": ("% computed", ""),
}
OWN, LOADED, COMPUTED = "local_cache_hit", "external_kv_transfer", "local_compute"  # vLLM's labels.


@dataclass
class Point:
    """One contestant at one rate, over all rounds. Times are in seconds."""

    first_tokens: list[float] = field(default_factory=list)
    between_tokens: list[float] = field(default_factory=list)
    within_goal: int = 0  # Requests.
    duration: float = 0.0
    prompt_tokens: dict[str, int] = field(default_factory=dict)  # By where their KV came from.

    def count_tokens(self, tokens: Counter[str]) -> None:
        self.prompt_tokens = dict(Counter(self.prompt_tokens) + tokens)

    def figures(self) -> dict[str, float]:
        first, between = (
            1000 * np.percentile(times, [50, 99])
            for times in (self.first_tokens, self.between_tokens)
        )
        tokens = Counter(self.prompt_tokens)
        shares = [100 * tokens[source] / tokens.total() for source in (LOADED, COMPUTED)]
        values = [*first, self.within_goal / self.duration, *between, *shares]
        return dict(zip(FIGURES, map(float, values), strict=True))


@dataclass
class Curves(Results):
    points: dict[float, dict[str, Point]] = field(default_factory=dict)  # By rate and contestant.

    def table(self) -> str:
        headings = "".join(f"{heading:>12}" for heading, _ in FIGURES.values())
        lines = [self.title]
        for rate, points in self.points.items():
            lines += ["", f"{f'{rate:g} a second; ms':18}{headings}"]
            for name, point in points.items():
                cells = "".join(f"{value:12.1f}" for value in point.figures().values())
                lines.append(f"  {name:16}{cells}")
        return "\n".join([*lines, "", *self.notes])

    def write_json(self, path: Path) -> None:
        rows = [
            {"rate": rate, "name": name, **point.figures(), "samples": asdict(point)}
            for rate, points in self.points.items()
            for name, point in points.items()
        ]
        whole = {"title": self.title, "results": rows, "notes": self.notes}
        path.write_text(json.dumps(whole, indent=1) + "\n")

    def write_plot(self, path: Path) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import LogFormatter

        figure = Figure((11, 6), layout="constrained")
        figure.suptitle(self.title, parse_math=False)
        figure.supxlabel("Requests a second", fontsize="medium")
        rates, panels = list(self.points), figure.subplots(2, 3, sharex=True).flatten()
        titles = {key: title for key, (_, title) in FIGURES.items() if title}
        for axes, (key, title) in zip(panels, titles.items(), strict=True):
            for name in self.points[rates[0]]:
                values = [self.points[rate][name].figures()[key] for rate in rates]
                axes.plot(rates, values, marker="o", label=name)
            axes.set_title(title, loc="left", fontsize="medium")
            axes.set_xticks(rates)
            if key.endswith("_ms"):  # An engine that falls behind is slower by orders of magnitude.
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:g}")
                axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
            else:
                axes.set_ylim(bottom=0)
        panels[0].legend()
        figure.savefig(path)
