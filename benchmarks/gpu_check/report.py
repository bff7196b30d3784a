"""Figures and checks in one JSON file. It is written anew after each part, so that a run which is
cut short leaves what it has found."""

import json
import traceback
from collections.abc import Callable
from pathlib import Path

from ucm.bench.results import Group, Results, say


class Report:
    def __init__(self, title: str, path: Path) -> None:
        self.results, self._path = Results(title), path
        self.checks: dict[str, str] = {}  # "ok", or what went wrong.

    def group(self, title: str, unit: str) -> Group:
        """The group of that title, which is added if it is new."""
        known = [group for group in self.results.groups if group.title == title]
        return known[0] if known else self.results.group(title, unit)

    def attempt(self, name: str, work: Callable[[], object]) -> bool:
        say(name)
        self.checks[name] = "did not end"
        self.write()
        try:
            work()
            self.checks[name] = "ok"
        except Exception as error:  # noqa: BLE001 - It is the finding, and other parts may work.
            self.checks[name] = repr(error)
            traceback.print_exc()
        self.write()
        return self.checks[name] == "ok"

    def include(self, path: Path) -> None:
        """Adds all that another report has written."""
        other = json.loads(path.read_text())
        for row in other["results"]:
            self.group(row["group"], row["unit"]).samples[row["name"]] = row["samples"]
        self.results.notes += other["notes"]
        self.checks |= other["checks"]

    def write(self) -> None:
        self.results.write_json(self._path)
        whole = json.loads(self._path.read_text()) | {"checks": self.checks}
        self._path.write_text(json.dumps(whole, indent=1) + "\n")

    def show(self) -> bool:
        """Prints the figures and the failures. Returns whether all checks have passed."""
        print(self.results.table())
        failures = {name: found for name, found in self.checks.items() if found != "ok"}
        for name, found in failures.items():
            print(f"FAILED {name}: {found}")
        return not failures
