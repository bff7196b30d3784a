"""Tiny models with seeded random weights, large enough that the output depends on the KV."""

import json
import random

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 1000
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# vLLM turns its prefix cache on for a hybrid model only with this argument.
HYBRID = {"enable_prefix_caching": True}
ARCHITECTURES = {
    "llama": {"head_dim": 64},
    "deepseek_v2": {
        "num_key_value_heads": 4,
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "first_k_dense_replace": 4,
        "num_experts_per_tok": 2,
    },
    "gemma2": {
        "head_dim": 64,
        "sliding_window": 200,
        "query_pre_attn_scalar": 64,
        "tie_word_embeddings": True,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"] * 2,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 128,
        "mamba_n_heads": 8,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
        "mamba_chunk_size": 128,
    },
    "qwen3_next": {
        "head_dim": 64,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
    "mixtral": {"head_dim": 64, "num_local_experts": 4},
    "qwen2": {"hidden_size": 256},
}


def save_model(folder, architecture="llama", seed=0, dtype=torch.bfloat16, **changes):
    """Saves a model into `folder`, and returns that. `changes` override fields of its config."""
    settings = COMMON | ARCHITECTURES[architecture] | changes
    config = transformers.AutoConfig.for_model(architecture, **settings)
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    return folder


def save_model_with_mtp(folder):
    """Saves a MiMo, which is a Qwen2 with one more layer that guesses the token after the next."""
    save_model(folder, "qwen2", num_nextn_predict_layers=1)
    config = json.loads((folder / "config.json").read_text())
    # vLLM makes the draft's config by copying this one, and the list would not fit its layers.
    config.pop("layer_types")
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["MiMoForCausalLM"]}))
    tensors = load_file(folder / "model.safetensors")
    size = config["hidden_size"]
    first = "model.layers.0."
    draft = {name.removeprefix(first): t.clone() for name, t in tensors.items() if first in name}
    draft["input_proj.weight"] = torch.randn(size, 2 * size, dtype=torch.bfloat16) / 10
    for norm in ("token", "hidden", "final"):
        draft[f"{norm}_layernorm.weight"] = torch.ones(size, dtype=torch.bfloat16)
    tensors |= {f"model.mtp_layers.0.{name}": tensor for name, tensor in draft.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_adapter(folder, seed):
    """Saves a LoRA adapter for the default model. It changes the values of every layer's KV."""
    folder.mkdir(exist_ok=True)
    torch.manual_seed(seed)
    tensors = {}
    for layer in range(COMMON["num_hidden_layers"]):
        name = f"base_model.model.model.layers.{layer}.self_attn.v_proj"
        tensors[f"{name}.lora_A.weight"] = torch.randn(8, 128, dtype=torch.bfloat16) / 4
        tensors[f"{name}.lora_B.weight"] = torch.randn(128, 8, dtype=torch.bfloat16) / 4
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def save_tokenizer(folder):
    """Saves a tokenizer in which token 7 is the word "t7". The last four tokens are special."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    special = ["<end_of_utterance>", "<fake_token_around_image>", "<global-img>", "<image>"]
    words = [f"t{n}" for n in range(VOCABULARY - len(special))] + special
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "t0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_image_model(folder):
    """Saves an Idefics3. The vocabulary's last token stands for an image, which takes 259."""
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 64, "patch_size": 4}
    text = COMMON | {"model_type": "llama", "head_dim": 64, "architectures": ["LlamaForCausalLM"]}
    config = transformers.Idefics3Config(
        vision_config=vision, text_config=text, image_token_id=VOCABULARY - 1, scale_factor=1
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config)
    model.to(torch.bfloat16).save_pretrained(folder)
    size = {"longest_edge": 64}
    images = transformers.Idefics3ImageProcessor(
        size=size, max_image_size=size, do_image_splitting=False
    )
    processor = transformers.Idefics3Processor(images, save_tokenizer(folder), image_seq_len=256)
    processor.save_pretrained(folder)
    return folder


def tokens(count, seed=0):
    """A random prompt without special tokens. The same seed gives the same prompt."""
    choose = random.Random(seed)
    return [choose.randrange(3, VOCABULARY - 4) for _ in range(count)]
