"""Keeps engines on loopback and tests away from the user's cache, and sorts tests into lanes."""

import os
import tempfile

import pytest
import torch

# These turn vLLM's usage reports off and keep its sockets on loopback. They must be set before
# anything imports vLLM.
os.environ.update(
    VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
)
os.environ["VLLM_USE_V1"] = "1"  # vLLM 0.9.1 may choose its older engine.
if not torch.cuda.is_available():
    # Triton reads this when it is first imported, and vLLM imports it.
    os.environ["TRITON_INTERPRET"] = "1"
for name in [name for name in os.environ if name.startswith("UCM_")]:
    del os.environ[name]

# `_own_cache_folder` gives UCM a new default folder. Downloaded models and vLLM's own cache stay
# where they are.
_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
os.environ.setdefault("HF_HOME", os.path.join(_home, "huggingface"))
os.environ.setdefault("VLLM_CACHE_ROOT", os.path.join(_home, "vllm"))


# scripts/test runs one pytest for each lane. A test file belongs to the lane of the first entry
# that its path starts with.
LANES = {
    # These three run `ucm status` or `ucm clear`, which fail if any store on the host is frozen. No
    # other lane runs a store while "stores" runs.
    "tests/engine/test_operations.py": "stores",
    "tests/engine/test_warm_and_move.py": "stores",
    "tests/generations/test_generations.py": "stores",
    "tests/engine/": "engines",
    "tests/fleet/test_engines.py": "engines",
    "tests/test_examples.py": "engines",
    "tests/test_packaging.py": "engines",
    # This lane mostly waits for servers and timeouts, and so it runs beside the engines.
    "tests/fleet/": "fleet",
    # These two lanes only compute.
    "tests/sim/": "simulator",
    "tests/connector/": "units",
    "tests/generations/": "units",
    "tests/kernels/": "units",
    "tests/kinds/": "units",
    "tests/vendors/": "units",
    "tests/versions/": "units",
    "tests/": "stores",
}


def pytest_addoption(parser):
    lanes = sorted(set(LANES.values()))
    parser.addoption(
        "--lane", choices=lanes, help="run only the tests of this lane of scripts/test"
    )


def pytest_ignore_collect(collection_path, config):
    """Leaves out the files of other lanes, without importing them."""
    wanted = config.getoption("lane")
    if not wanted or not collection_path.match("test_*.py"):
        return None
    path = collection_path.relative_to(config.rootpath).as_posix()
    lane = next(lane for prefix, lane in LANES.items() if path.startswith(prefix))
    return None if lane == wanted else True  # False would overrule pytest's own reasons.


def pytest_collection_modifyitems(items):
    for item in items:
        # A planted bug tests the simulator's own checks, and those seldom change.
        if "planted_bug" in item.name or item.get_closest_marker("cross"):
            item.add_marker("extended")
    # The tests that start an engine come last, because the others find a fault sooner.
    items.sort(key=lambda item: bool(item.get_closest_marker("engine")))


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", folder)
        yield
