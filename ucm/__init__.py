"""UCM keeps vLLM's KV cache in host memory and on disk."""
