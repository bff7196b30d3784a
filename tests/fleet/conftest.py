import tempfile
from pathlib import Path

import pytest

from tests.fleet.servers import ENVIRONMENT


@pytest.fixture(scope="package", autouse=True)
def _made_up_credentials():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def path():
    """A place for a store's socket. One under pytest's `tmp_path` may be too long for that."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "run", "ucm.sock")
