from tests.sim.conftest import _quiet, declined, sim

__all__ = ["_quiet", "declined", "sim"]
