"""The connector classes for older versions and for plugins, as vLLM sees them."""

import pickle

import pytest

from ucm.connector.patches.legacy import LegacyConnector
from ucm.connector.patches.plugin import PluginConnector


@pytest.mark.parametrize("kind", [LegacyConnector, PluginConnector], ids=["legacy", "plugin"])
def test_every_connector_has_the_name_under_which_it_is_registered(kind):
    assert kind.__name__ == "UCMConnector"  # MultiConnector looks up its stats class by this.
    assert pickle.loads(pickle.dumps(kind)) is kind
