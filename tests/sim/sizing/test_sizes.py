"""`ucm simulate` in bytes, and the size that it recommends."""

import json

import pytest

from tests.sim.sizing.test_simulate import simulate, text
from ucm import cli
from ucm.simulation import traffic
from ucm.simulation.model_size import bytes_per_token
from ucm.simulation.recommendation import WANTED_SHARE, recommend
from ucm.simulation.replay import replay

MIB = 1 << 20
LLAMA_8B = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}
LLAMA_8B["num_key_value_heads"] = 8
DEEPSEEK = {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}


@pytest.fixture
def file(tmp_path):
    """Three prompts of four blocks take turns. At 64 KiB a token, a block has 1 MiB."""
    prompts = [[4 * (turn % 3) + k for k in range(4)] for turn in range(30)]
    path = tmp_path / "trace.jsonl"
    path.write_text(text({"input_length": 64, "hash_ids": ids} for ids in prompts))
    return path


@pytest.mark.parametrize(
    "token",
    [
        ["--bytes-per-token", "64KiB"],
        ["--bytes-per-token", "65536"],
        ["--model", "llama-3-8b", "--kv-cache-dtype", "fp8"],
    ],
)
def test_sizes_in_bytes_replay_as_the_blocks_that_fit_them(file, token):
    sizes = ["--cpu-size", "4 MiB, 8.9mb", "--disk-size", "1GB", "--device-size", "2MiB"]
    in_bytes = simulate(file, *sizes, *token)
    in_blocks = simulate(file, "--blocks", "4,8", "--disk-blocks", "953", "--device-blocks", "2")
    for one, other in zip(in_bytes, in_blocks, strict=True):
        assert other.items() <= one.items()
        assert (one["cpu_size"], one["disk_size"]) == (one["blocks"] * MIB, 953 * MIB)


def test_a_recorded_trace_knows_its_bytes(file):
    line = {"input_length": 32, "hash_ids": [1, 2], "block_tokens": 16, "block_bytes": 2 * MIB}
    file.write_text(text([line] * 2))
    assert simulate(file, "--cpu-size", "9MiB", "--disk-size", "0")[0]["blocks"] == 4


def test_it_recommends_the_room_that_the_traffic_needs(file, capsys):
    (row,) = simulate(file, "--cpu-size", "2MiB", "--bytes-per-token", "64KiB", "--policy", "ucm")
    found = row["recommended"]
    assert (found["size"], found["hit_rate"], found["least_memory_blocks"]) == (12 * MIB, 0.9, 6)
    assert "Recommended: 12 MiB" in capsys.readouterr().out
    simulate(file)
    assert "Recommended: 12 blocks" in capsys.readouterr().out


def test_it_recommends_nothing_where_the_device_holds_all(file, capsys):
    assert simulate(file, "--device-blocks", "12")[0]["recommended"]["blocks"] == 0
    assert "No size helps" in capsys.readouterr().out


def test_the_recommended_size_gets_nearly_all_hits_and_half_of_it_does_not():
    trace = traffic.generate("documents", requests=300)
    found = recommend(trace, lambda policy, blocks: replay(trace, policy, blocks))
    wanted = WANTED_SHARE * replay(trace, "belady", 10**6).hit_rate
    assert replay(trace, "ucm", found.blocks).hit_rate == found.hit_rate >= wanted
    assert replay(trace, "ucm", found.blocks // 2).hit_rate < wanted


@pytest.mark.parametrize(
    "config, size",
    [
        (LLAMA_8B, 128 << 10),
        ({"text_config": LLAMA_8B}, 128 << 10),
        (LLAMA_8B | {"head_dim": 64}, 64 << 10),
        (LLAMA_8B | {"num_key_value_heads": None}, 512 << 10),
        (LLAMA_8B | {"layer_types": ["sliding_attention", "full_attention"] * 16}, 64 << 10),
        (LLAMA_8B | {"sliding_window": 1024, "use_sliding_window": False}, 128 << 10),
        (DEEPSEEK, 61 * 1152),
    ],
)
def test_a_models_config_gives_its_bytes(tmp_path, config, size):
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert bytes_per_token(str(tmp_path), 2) == size
    assert bytes_per_token(str(tmp_path / "config.json"), 1) == size // 2


@pytest.mark.parametrize(
    "flags, config, cause",
    [
        (["--cpu-size", "1GiB"], None, "add --model or --bytes-per-token"),
        (["--cpu-size", "1MiB", "--model", "llama-3-8b"], None, "less than one block of 2 MiB"),
        (["--model", "/nowhere"], None, "/nowhere: there is no such folder"),
        (["--kv-cache-dtype", "fp8"], None, "needs --model"),
        ([], LLAMA_8B | {"sliding_window": 1024}, "has sliding_window"),
        ([], [], "no JSON object"),
        ([], LLAMA_8B | {"hidden_size": "4096"}, "no whole number for hidden_size"),
        ([], LLAMA_8B | {"hybrid_override_pattern": "M-M*"}, "has hybrid_override_pattern"),
    ],
)
def test_what_gives_no_size_is_refused_with_its_cause(file, capsys, flags, config, cause):
    if config is not None:
        file.with_name("config.json").write_text(json.dumps(config))
        flags = ["--model", str(file.parent)]
    assert cli.main(["simulate", str(file), *flags]) == 2
    assert cause in capsys.readouterr().err
