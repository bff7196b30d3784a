"""The code of `ucm doctor` and `ucm bench` that needs vLLM. It can be imported without vLLM."""
