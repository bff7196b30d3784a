"""Keeps every engine on loopback, and every test away from the user's own settings and cache."""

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


def pytest_collection_modifyitems(items):
    """Runs the tests that start an engine last, because the others find a fault sooner."""
    items.sort(key=lambda item: bool(item.get_closest_marker("engine")))


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", folder)
        yield
