"""The settings of ModelEngine-Group/unified-cache-management."""

import json

import pytest
import yaml

from ucm.migration import translate
from ucm.settings import SettingError, Settings, read_settings


def store(name="UcmPipelineStore", **config):
    return {"ucm_connector_name": name, "ucm_connector_config": config}


def read(given):
    settings, ignored = translate(given)
    return read_settings(settings), ignored


@pytest.mark.parametrize("form", ["inline", "YAML", "YAML from Windows", "JSON"])
def test_every_form_gives_the_same_settings(form, tmp_path):
    sizes = {"cache_buffer_capacity_gb": 8, "posix_capacity_gb": "1024", "timeout_ms": 30000}
    config = store(
        store_pipeline="Cache|Posix", storage_backends="/a:/b c", io_direct=False, **sizes
    )
    given = {"ucm_connectors": [config], "use_layerwise": True, "ucm_sparse_config": None}
    if form != "inline":
        text = json.dumps(given, indent="\t") if form == "JSON" else yaml.dump(given)
        data = text.replace("\n", "\r\n").encode("utf-16") if "Windows" in form else text.encode()
        (tmp_path / "theirs").write_bytes(data)
        given = {"UCM_CONFIG_FILE": str(tmp_path / "theirs")}
    expected = Settings(8 << 30, ("/a", "/b c"), 1 << 40, load_timeout=30, namespace="ours")
    assert read(given | {"namespace": "ours"}) == (expected, ["io_direct", "use_layerwise"])


@pytest.mark.parametrize(
    "given, expected",
    [
        (store("UcmNfsStore", storage_backends="/a", io_direct=True), Settings(disk_path=("/a",))),
        (store(store_pipeline="Cache|Empty"), Settings(disk_size=0)),
        (store(posix_capacity_gb=0, cache_buffer_capacity_gb=0), Settings()),
        (store(posix_capacity_gb=1) | {"disk_size": "2GiB"}, Settings(disk_size=2 << 30)),
    ],
)
def test_a_store_without_the_list(given, expected):
    assert read(given) == (expected, [])


@pytest.mark.parametrize(
    "given, cause",
    [
        (store() | {"ucm_sparse_config": {"GSAOnDevice": {}}}, "ucm_sparse_config: .* lacks"),
        ({"hit_ratio": 0}, "hit_ratio: .* lacks"),
        (store("UcmMooncakeStore"), "lacks UcmMooncakeStore"),
        (store(store_pipeline="YuanRong"), "lacks YuanRong"),
        (store(posix_capacity_gb="lots"), "posix_capacity_gb: must be a number"),
        ({"ucm_connectors": [store(), store()]}, "must list one"),
        ({"ucm_connectors": "UcmNfsStore"}, "must list one"),
        ({"UCM_CONFIG_FILE": "/nowhere"}, "UCM_CONFIG_FILE: /nowhere: .*No such file"),
        (store() | {"namespce": "a"}, "the nearest is namespace"),
    ],
)
def test_what_cannot_carry_over_is_an_error_that_names_it(given, cause):
    with pytest.raises(SettingError, match=cause):
        read(given)
