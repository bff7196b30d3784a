"""Renders the Helm chart, and runs its containers' commands as processes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

from tests import systems

DEPLOYMENT = Path(__file__).parents[2] / "examples/deployment"


def helm(verb, values, *flags):
    command = [
        systems.conda("helm", "kubernetes-helm") / "helm",
        verb,
        DEPLOYMENT / "chart",
        *flags,
    ]
    text = json.dumps(values)
    return subprocess.run([*command, "-f", "-"], input=text, capture_output=True, text=True)


def render(values):
    result = helm("template", values)
    assert not result.returncode, result.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(result.stdout)}


def as_process(workload, folder, secrets=None):
    """The command and the variables of its container, with each volume's path under `folder`."""
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    mounts = {each["mountPath"]: folder / each["name"] for each in container["volumeMounts"]}
    variables = {}
    for each in container.get("envFrom", ()):
        variables |= secrets[each["secretRef"]["name"]]
    for each in container["env"]:
        value = each.get(
            "value", "127.0.0.1"
        )  # The pod's address is the one field that it asks for.
        for path, place in mounts.items():
            place.mkdir(exist_ok=True)
            value = f"{place}{value.removeprefix(path)}" if value.startswith(path) else value
        variables[each["name"]] = value
    words = [*container["command"], *container.get("args", ())]
    command = [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], word) for word in words]
    programs = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return command, {**os.environ, "PATH": programs, **variables}
