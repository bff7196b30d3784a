"""vLLM's cache of encoded media outlasts a change of weights, unless it is emptied."""

import pytest
from PIL import Image

from tests.engine.models import VOCABULARY, save_image_model, tokens
from tests.engine.offline import Offline

pytestmark = pytest.mark.engine


def update_weights(llm):
    def scale(model):
        for weight in model.parameters():
            weight.data.mul_(1.01)

    llm.apply_model(scale)
    assert llm.reset_prefix_cache()


def test_images_are_saved_after_an_update_unless_their_encodings_may_be_stale(tmp_path):
    prompt = {
        "prompt_token_ids": [VOCABULARY - 1, *tokens(126)],
        "multi_modal_data": {"image": [Image.new("RGB", (64, 64), "red")]},
    }

    def hits_the_second_time():
        first = engine.ask_afresh(prompt)
        own = engine.ask(prompt)
        second = engine.ask_afresh(prompt)
        assert not first.cached and (not second.cached or second.output == own.output)
        return second.loaded == {"memory": 384}

    model = save_image_model(tmp_path / "model")
    with Offline(model, {"disk_size": 0}, skip_tokenizer_init=False) as engine:
        engine.call(update_weights)  # Nothing has been encoded yet.
        assert hits_the_second_time()
        engine.call(update_weights)
        assert not hits_the_second_time() and "stale KV" in engine.log()
        engine.call(lambda llm: llm.llm_engine.reset_encoder_cache())
        assert hits_the_second_time()
