from tests.sim.conftest import _quiet, sim

__all__ = ["_quiet", "sim"]
