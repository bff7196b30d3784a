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
