import os
import tempfile

import pytest
import torch

# Before anything imports vLLM: no usage reports, and every socket on loopback.
os.environ.update(
    VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
)
os.environ["VLLM_USE_V1"] = "1"  # vLLM 0.9.1 may choose its older engine.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported, which vLLM does.
for name in [name for name in os.environ if name.startswith("UCM_")]:
    del os.environ[name]

# Models and vLLM's own notes stay where they are; UCM's default folder is a new one.
_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
os.environ.setdefault("HF_HOME", os.path.join(_home, "huggingface"))
os.environ.setdefault("VLLM_CACHE_ROOT", os.path.join(_home, "vllm"))


def pytest_collection_modifyitems(items):
    """Engines need both cores, so they come last. The tests before them mostly wait, which leaves
    a core to those that scripts/test runs beside them."""
    items.sort(key=lambda item: bool(item.get_closest_marker("engine")))


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", folder)
        yield
