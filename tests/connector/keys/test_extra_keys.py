"""A request's adapter, media and embeddings count by content, whatever their names."""

import logging
import shutil
from types import SimpleNamespace

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import PlaceholderRange

from tests.engine.models import save_adapter
from ucm.connector.keys.extra_keys import UNLIMITED, ExtraKeysReader
from ucm.monitor import Monitor


@pytest.fixture
def contents():
    model = SimpleNamespace(is_mm_prefix_lm=False)
    config = SimpleNamespace(lora_config=LoRAConfig(), model_config=model)
    contents = ExtraKeysReader(config, Monitor(logging.getLogger(__name__)))
    yield contents
    contents.close()


def read(contents, **fields):
    request = {"resumable": False, "cache_salt": None, "mm_features": [], "lora_request": None}
    request |= {"prompt_embeds": None, "prompt_is_token_ids": None, "num_prompt_tokens": 100}
    request |= {"sampling_params": None, "kv_transfer_params": None}
    return contents.read(SimpleNamespace(**request | fields)).result()


def image(contents, data, name="1", offset=10):
    values = data and {key: SimpleNamespace(data=value) for key, value in data.items()}
    position = PlaceholderRange(offset, 16)
    feature = SimpleNamespace(identifier=name, modality="image", mm_position=position, data=values)
    return read(contents, mm_features=[feature])


def test_an_image_counts_by_its_pixels_and_position(contents):
    black, white = {"pixels": torch.zeros(64)}, {"pixels": torch.ones(64)}
    first = image(contents, black)
    assert image(contents, black, name="2").marks == first.marks
    assert image(contents, black, offset=11).marks != first.marks
    assert not contents.ambiguous(*first.media_names)
    assert image(contents, white).marks != first.marks
    assert contents.ambiguous(*first.media_names)


@pytest.mark.parametrize(
    "data",
    [None, {"address": 5}, {"image_grid_thw": torch.tensor([1, 4, 4])}, {"pixels": object()}],
    ids=["kept from the scheduler", "in shared memory", "only its size", "of an unknown type"],
)
def test_caching_ends_before_an_image_whose_bytes_cannot_be_seen(contents, data):
    assert image(contents, data).limit == 10


def test_an_adapter_counts_by_its_files(contents, tmp_path):
    one, other = save_adapter(tmp_path / "one", 1), save_adapter(tmp_path / "other", 2)
    moved = shutil.copytree(one, tmp_path / "moved")
    marks = [
        read(contents, lora_request=LoRARequest("same name", number + 1, str(folder))).marks
        for number, folder in enumerate([one, moved, other])
    ]
    assert marks[0] == marks[1] != marks[2]


def test_an_adapter_edited_since_a_worker_loaded_it_is_not_cached(contents, tmp_path):
    lora = LoRARequest("name", 1, str(save_adapter(tmp_path / "adapter", 1)))
    contents.before_adapter_loads(lora)
    before = read(contents, lora_request=lora)
    assert before.limit == UNLIMITED and contents.confirm(before).result()
    save_adapter(tmp_path / "adapter", 2)
    assert not contents.confirm(before).result()
    assert read(contents, lora_request=lora).limit == 0


def test_embeddings_count_only_where_there_is_no_token(contents):
    embeds = torch.ones(4, 8, dtype=torch.bfloat16)
    mixed = read(contents, prompt_embeds=embeds, prompt_is_token_ids=[True, False, True, True])
    assert [position for position, _ in mixed.marks] == [1]
    whole = read(contents, prompt_embeds=embeds)
    embeds[2, 7] = 2
    changed = read(contents, prompt_embeds=embeds)
    assert [a == b for a, b in zip(whole.marks, changed.marks, strict=True)] == [1, 1, 0, 1]
