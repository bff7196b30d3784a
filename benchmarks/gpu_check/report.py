"""Collects figures and checks in one JSON file.

The file is rewritten around every check, so that an interrupted run leaves what it has found.
"""

import json
import traceback
from collections.abc import Callable
from pathlib import Path

from ucm.bench.results import Comparison, Results, say


class Report:
    """The results of a run, which are kept in the file at `path`."""

    def __init__(self, title: str, path: Path) -> None:
        self.results = Results(title)
        self._path = path
        self.checks: dict[str, str] = {}  # Each check has "ok", or says what went wrong.

    def group(self, title: str, unit: str) -> Comparison:
        """Return the group of figures with this title, and add it if it is new."""
        known = [group for group in self.results.groups if group.title == title]
        return known[0] if known else self.results.group(title, unit)

    def attempt(self, name: str, work: Callable[[], object]) -> bool:
        """Run `work` as the check `name`, and return whether it has passed."""
        say(name)
        self.checks[name] = "did not end"
        self.write()
        try:
            work()
            self.checks[name] = "ok"
        except Exception as error:  # noqa: BLE001 - The error is the finding. Other checks go on.
            self.checks[name] = repr(error)
            traceback.print_exc()
        self.write()
        return self.checks[name] == "ok"

    def include(self, path: Path) -> None:
        """Add all that another report has written to `path`."""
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
        """Print the figures and the failures, and return whether all checks have passed."""
        print(self.results.table())
        failures = {name: found for name, found in self.checks.items() if found != "ok"}
        for name, found in failures.items():
            print(f"FAILED {name}: {found}")
        return not failures
