"""The parts of `ucm doctor` and `ucm bench` that need vLLM. They import without it."""
