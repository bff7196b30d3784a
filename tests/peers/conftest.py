import pytest

from tests.fleet.servers import Valkey


@pytest.fixture
def directory(tmp_path):
    with Valkey(tmp_path) as valkey:
        yield valkey
