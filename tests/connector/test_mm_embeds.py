"""`--enable-mm-embeds` stays as the operator has set it."""

import pytest
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs

from tests.engine.models import save_image_model
from ucm.bench.engine import transfer_config

OTHER = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}


def multi(*members):
    extra = {"connectors": list(members)}
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }


@pytest.mark.slow
def test_ucm_does_not_turn_embedding_inputs_on(tmp_path):
    def accepts_embeddings(connector, **flags):
        arguments = EngineArgs(
            str(model), kv_transfer_config=KVTransferConfig(**connector), **flags
        )
        config = arguments.create_engine_config()
        assert config.kv_transfer_config.kv_connector == connector["kv_connector"]
        return config.model_config.multimodal_config.enable_mm_embeds

    model, ucm = save_image_model(tmp_path), transfer_config({})
    assert not accepts_embeddings(ucm)
    assert not accepts_embeddings(transfer_config({}, "kv_consumer"))
    assert not accepts_embeddings(multi(ucm, ucm))
    assert accepts_embeddings(ucm, enable_mm_embeds=True)
    assert accepts_embeddings(OTHER) and accepts_embeddings(multi(ucm, OTHER))  # vLLM decides this.
