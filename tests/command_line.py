"""Runs the `ucm` command as a user would, in a process of its own."""

import json
import subprocess
import sys

COMMAND = [sys.executable, "-m", "ucm"]


def ucm(*arguments, exits=0, stdin=subprocess.DEVNULL):
    """Run the command, and check that it ends with the code `exits` and without a traceback."""
    result = subprocess.run([*COMMAND, *arguments], stdin=stdin, capture_output=True, text=True)
    assert result.returncode == exits and "Traceback" not in result.stderr, result
    result.json = json.loads(result.stdout) if "--json" in arguments else None
    return result
