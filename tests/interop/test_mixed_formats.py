"""A release that knows only chunk format 1 shares a folder with one that compresses."""

import pytest

from tests.interop.test_upgrades import RELEASES, run_released
from tests.store.clients import chunk_files
from ucm.bench.limits import kv_like
from ucm.store import Client, chunk

# It prints whether it has hit, and then saves the value as an engine would after a miss.
GET_AND_PUT = """
import pathlib, sys
from ucm.store import Client, chunk

assert not hasattr(chunk, "COMPRESSED_VERSION")
data = pathlib.Path(sys.argv[2]).read_bytes()
with Client(cpu_size="16MiB", disk_path=sys.argv[1]) as store:
    print({None: "miss", data: "hit"}[store.get("a")])
    assert store.put("a", data) and store.flush()
"""


@pytest.mark.parametrize("commit", RELEASES)
def test_an_older_release_misses_once_and_then_both_hit_on_its_file(commit, tmp_path):
    data = kv_like(1 << 20, 1)
    (tmp_path / "value").write_bytes(data)
    folder = tmp_path / "kv"
    settings = {"cpu_size": "16MiB", "disk_path": folder, "compression": "on"}

    def older():
        result = run_released(commit, GET_AND_PUT, folder, tmp_path / "value")
        assert not result.returncode
        return result.stdout.strip()

    with Client(**settings) as store:
        assert store.put("a", data)
    (file,) = chunk_files(folder)
    assert chunk.is_compressed(file.read_bytes())
    with Client(**settings) as store:
        assert store.find(["a"]) == ["disk"]
        assert older() == "miss"
        inode = file.stat().st_ino
        assert store.get("a") == data and store.put("a", data) and store.flush()
    assert older() == "hit"
    assert file.stat().st_ino == inode and not chunk.is_compressed(file.read_bytes())
