"""Small wrappers around vLLM, for what it does not tell a connector."""
