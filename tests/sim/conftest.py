import logging

import pytest

from tests.sim.run import Simulation, quiet


@pytest.fixture(autouse=True)
def _quiet():
    with quiet():
        yield


@pytest.fixture
def sim():
    with Simulation() as simulation:
        yield simulation


@pytest.fixture
def declined(monkeypatch):
    """Each reason that UCM gives for caching nothing."""
    reasons = []

    def warning(text, *args, **_):
        if text.startswith("UCM caches nothing"):
            reasons.append(str(args[0]))

    monkeypatch.setattr(logging.getLogger("vllm.ucm"), "warning", warning)
    return reasons
