"""Packs vLLM and UCM for a GPU host without a network. See docs/gpu-check.md."""
