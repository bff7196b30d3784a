"""The dashboard against Grafana's own models of one. Grafana itself does not run here."""

import json
import sys
from pathlib import Path

from tests import systems

DASHBOARD = Path(__file__).parents[2] / "examples/monitoring/dashboard.json"


def lost(given, kept, place=""):
    """Return the paths of the values in the JSON `given` that `kept` lacks or has changed."""
    if isinstance(given, dict) and isinstance(kept, dict):
        return [p for key in given for p in lost(given[key], kept.get(key), f"{place}/{key}")]
    if isinstance(given, list) and isinstance(kept, list) and len(given) == len(kept):
        return [p for n, each in enumerate(given) for p in lost(each, kept[n], f"{place}/{n}")]
    return [] if given == kept else [place]


def test_its_models_keep_every_field():
    sys.path.append(str(systems.pip("grafana", "grafana-foundation-sdk==1769699998!10.1.0")))
    from grafana_foundation_sdk.cog import encoder, plugins
    from grafana_foundation_sdk.models.dashboard import Dashboard

    plugins.register_default_plugins()

    def through(data):
        return json.loads(encoder.JSONEncoder().encode(Dashboard.from_json(data)))

    given = json.loads(DASHBOARD.read_text())
    assert lost(given, through(given)) == []
    given["panels"][0]["tilte"] = "misspelt"
    assert lost(given, through(given)) == ["/panels/0/tilte"]
