"""What UCM says of a setting that it does not know, such as one of LMCache's."""

import re

import pytest

from ucm.setting_hints import explain_unknown
from ucm.settings import PARSERS, SettingError, read_settings

LMCACHE_FILE = """
chunk_size: 256
local_cpu: true
max_local_cpu_size: 5.0
local_disk: "file:///mnt/kv/"
max_local_disk_size: 100
remote_url: "redis://localhost:6379"
numa_mode: auto
extra_config:
  use_odirect: true
"""


def error_for(**given):
    with pytest.raises(SettingError) as caught:
        read_settings(given, environ={})
    return str(caught.value)


def settings_named_in(text):
    return set(re.findall(r"\w+", text)) & PARSERS.keys()


@pytest.mark.parametrize("prefix", ["", "lmcache."])
@pytest.mark.parametrize(
    "theirs, ours",
    [
        ("chunk_size", {"chunk_tokens"}),
        ("max_local_cpu_size", {"cpu_size"}),
        ("local_disk", {"disk_path"}),
        ("max_local_disk_size", {"disk_size"}),
        ("blocking_timeout_secs", {"load_timeout"}),
        ("mp.port", {"server"}),
        ("p2p_init_ports", {"peer_directory"}),
        ("pd_buffer_size", {"disk_path", "remote_url"}),
        ("local_cpu", set()),
        ("blend_min_tokens", set()),
    ],
)
def test_a_key_of_lmcaches_points_to_the_setting_with_its_meaning(prefix, theirs, ours):
    error = error_for(**{prefix + theirs: 1})
    assert f"{theirs} is LMCache's" in error and settings_named_in(error) == ours


@pytest.mark.parametrize(
    "key", ["numa_mode", "remote_config_url", "maru_pool_size", "maru_path", "app_id", "x"]
)
def test_a_key_that_is_near_none_gets_no_hint(key):
    assert error_for(**{key: 1}) == f"UCM setting {key} is unknown"


def test_one_error_covers_a_whole_file_of_lmcaches(tmp_path):
    (tmp_path / "lmcache.yaml").write_text(LMCACHE_FILE)
    error = error_for(config_file=tmp_path / "lmcache.yaml")
    unknown = set(re.findall(r"(?m)^\w+", LMCACHE_FILE)) - {"remote_url"}
    assert set(re.findall(r"(\w+)(?: in config_file)? is (?:LMCache's|unknown)", error)) == unknown
    ours = {"chunk_tokens", "cpu_size", "disk_path", "disk_size", "config_file"}
    assert settings_named_in(error) == ours


def test_every_setting_with_a_letter_missing_is_pointed_to_itself():
    for key in PARSERS:
        assert explain_unknown(key[:2] + key[3:], PARSERS).endswith(f"the nearest is {key}")


def test_thousands_of_unknown_keys_give_a_short_error():
    assert len(error_for(**{f"key{number}": 1 for number in range(5000)})) < 1000
