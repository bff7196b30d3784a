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


def helm_program():
    return systems.conda("helm", "kubernetes-helm") / "helm"


def helm(verb, values, *flags):
    command = [helm_program(), verb, DEPLOYMENT / "chart", *flags]
    text = json.dumps(values)
    return subprocess.run([*command, "-f", "-"], input=text, capture_output=True, text=True)


def render(values):
    """The Kubernetes objects that the chart makes from these values, by kind."""
    result = helm("template", values)
    assert not result.returncode, result.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(result.stdout)}


def as_process(workload, folder, secrets=None):
    """Returns the command and the environment that run a workload's container as a process.

    Its volumes become folders under `folder`. `secrets` holds each secret's variables, by name.
    """
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    mounts = {each["mountPath"]: folder / each["name"] for each in container["volumeMounts"]}
    for place in mounts.values():
        place.mkdir(exist_ok=True)
    variables = {}
    for each in container.get("envFrom", ()):
        variables |= secrets[each["secretRef"]["name"]]
    for each in container["env"]:
        # The only variable without a value is the pod's address.
        value = each.get("value", "127.0.0.1").replace("$(POD_IP)", "127.0.0.1")
        places = (f"{mounts[p]}{value.removeprefix(p)}" for p in mounts if value.startswith(p))
        variables[each["name"]] = next(places, value)
    words = [*container["command"], *container.get("args", ())]
    command = [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], word) for word in words]
    programs = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return command, {**os.environ, "PATH": programs, **variables}
