import pytest

from tests.engine.models import save_model, save_tokenizer


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_tokenizer(folder)
    return save_model(folder)


@pytest.fixture
def disk(tmp_path):
    """Settings for a cache of this test's own."""
    return {"disk_path": str(tmp_path / "kv cache")}
