import pytest

from tests.engine.models import save_model, save_tokenizer


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny Llama with a tokenizer, which tests share and must not change."""
    folder = tmp_path_factory.mktemp("llama")
    save_tokenizer(folder)
    return save_model(folder)


@pytest.fixture
def disk(tmp_path):
    """UCM's settings for a disk tier that only this test uses."""
    return {"disk_path": str(tmp_path / "kv cache")}
