from tests.sim.conftest import _quiet, declined, sim
from tests.sim.versions import MINOR

__all__ = ["_quiet", "declined", "sim"]

# A vLLM before 0.35 has none of those models.
collect_ignore = ["test_families.py"] if MINOR < 35 else []
