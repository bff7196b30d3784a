"""The models that the benchmarks name."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# This table gives the bytes of KV that each model has for one token, in bf16.
MODELS = {"llama-3-8b": 128 << 10, "llama-3-70b": 320 << 10, "deepseek-v3": 61 * 1152}
