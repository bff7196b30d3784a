"""UCM with other systems, each of them real. `scripts/test --fleet` installs and runs them."""

import tempfile
from pathlib import Path

import pytest
import torch

from tests.engine.models import save_model, save_tokenizer

ARGUMENTS = ["--dtype", "float32", "--max-model-len", "2048", "--max-num-seqs", "8"]
ARGUMENTS += ["--served-model-name", "tiny"]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    path = save_model(tmp_path_factory.mktemp("model"), dtype=torch.float32)
    save_tokenizer(path)
    return str(path)


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as name:  # Short enough for sockets.
        yield Path(name)
