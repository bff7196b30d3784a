"""Small copies of the largest models' configurations.

They have few layers and experts, and a narrow hidden state. What decides the KV cache is the
default of the family's class in Transformers or vLLM, or else a value that vLLM's kernels accept.
"""

from typing import NamedTuple

SMALL = {
    "vocab_size": 512,
    "hidden_size": 1024,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "num_hidden_layers": 4,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


class Family(NamedTuple):
    architecture: str
    model_type: str
    config: dict
    arguments: dict = {}  # noqa: RUF012 - These are the engine's arguments.
    draft: "Family | None" = None


class Built(NamedTuple):
    """What vLLM makes of a family."""

    config: bytes  # The engine's configuration, pickled.
    stages: list[dict]  # For each pipeline stage, what each layer declares.
    backends: dict[str, str]  # The name of each layer's backend.
    refusal: str | None = None  # Why vLLM does not start it with UCM.


SPLITS = [(1, 1), (4, 1), (1, 2)]  # Tensor-parallel and pipeline-parallel sizes.

_V4 = {
    "n_routed_experts": 8,
    "num_hash_layers": 0,
    "qk_rope_head_dim": 64,
    "topk_method": "noaux_tc",
    "compress_ratios": [0, 4, 128, 4],
}
_V41 = _V4 | {
    "compress_ratios": [2, 2, 1, 1],
    "kv_source_layer_ids": [0, 2],
    "index_source_layer_ids": [0, 2],
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "num_experts_per_tok": 6,
    "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "compress_rope_theta": 160000.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
}
_QWEN4 = {
    "num_experts": 16,
    "output_gate_type": "sigmoid",
    "partial_rotary_factor": 0.25,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_STEP5 = {
    "num_attention_heads": 64,
    "num_attention_groups": 4,
    "head_dim": 192,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 512,
    "use_head_wise_attn_gate": True,
    "use_moe_router_bias": True,
    "need_fp32_gate": True,
    "sparse_config": {"enabled": True},
}
_KIMI = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_nope": True,
    "linear_attn_config": {
        "kda_layers": [1, 2, 3],
        "full_attn_layers": [4],
        "num_heads": 32,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
    },
    "dsa_config": {"dsa_layers": [4]},
}
_GLM = {"n_routed_experts": 8, "mhc": True, "mla_use_nope": True}
_GLM |= {"indexer_rope_interleave": True, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_HY = {"n_routed_experts": 8, "layer_types": ["sliding_attention", "sparse_attention"] * 2}
_DENSE = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
_DFLASH = _DENSE | {
    "num_hidden_layers": 2,
    "num_target_layers": 4,
    "block_size": 4,
    "dflash_config": {
        "mask_token_id": 3,
        "target_layer_ids": [1, 2],
        "use_swa": True,
        "swa_window_size": 256,
    },
}
_DRAFTER = Family("DFlashDraftModel", "qwen3", _DFLASH, {"method": "dflash"})

FAMILIES = {
    "DeepSeek V4": Family("DeepseekV4ForCausalLM", "deepseek_v4", _V4),
    "DeepSeek V4.1": Family("DeepseekV41ForCausalLM", "deepseek_v41", _V41),
    "DeepSeek V4.1 without replay": Family(
        "DeepseekV41ForCausalLM", "deepseek_v41", _V41, {"swa_bounded_replay": False}
    ),
    "GLM5-Next": Family("Glm5NextForCausalLM", "glm5_next_text", _GLM),
    "Qwen4Exp": Family("Qwen4ExpForCausalLM", "qwen4_exp_text", _QWEN4),
    "Step5": Family("Step5ForCausalLM", "step5", _STEP5),
    "Kimi K3.1": Family("KimiLinearForCausalLM", "kimi_linear", _KIMI),
    "HY V4 Flash": Family("HYV4FlashForCausalLM", "hy_v4_flash", _HY),
    "DFlash": Family("Qwen3ForCausalLM", "qwen3", _DENSE, draft=_DRAFTER),
    "DFlash on Qwen3-Next": Family(
        "Qwen3NextForCausalLM", "qwen3_next", {"num_experts": 16}, draft=_DRAFTER
    ),
}
