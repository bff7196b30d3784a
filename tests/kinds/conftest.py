from tests.sim.conftest import _quiet, declined, sim
from tests.sim.versions import MINOR

__all__ = ["_quiet", "declined", "sim"]

collect_ignore = ["test_families.py"] * (MINOR < 35)  # It has none of those models.
