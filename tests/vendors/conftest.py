from tests.sim.conftest import _quiet, declined, sim
from tests.vendors.ascend import RELEASE

collect_ignore = [] if RELEASE else ["test_ascend.py"]
__all__ = ["_quiet", "declined", "sim"]
