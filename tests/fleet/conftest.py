import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as folder:  # Short enough for a socket.
        yield Path(folder, "run", "ucm.sock")
