from tests.sim.conftest import _quiet, sim
from tests.sim.versions import MINOR

# tests/engine covers 0.32. There is no CPU engine of 0.35, and its block tables need a GPU.
collect_ignore = ["test_engine.py"] * (MINOR >= 32) + ["test_slots.py"] * (MINOR >= 35)
__all__ = ["_quiet", "sim"]
