"""What the tests ask of a running `vllm serve`, and how they compare its answers."""

import pytest

from ucm.bench.private_store import store_of
from ucm.store import messages

# With these arguments a chat's prompt is its first message, so that a test chooses every token.
PLAIN_CHAT = ["--chat-template", "{{ messages[0]['content'] }}"]
PLAIN_CHAT += ["--chat-template-content-format", "string"]


def ask(engine, prompt, max_tokens=4):
    """Empties vLLM's own prefix cache and sends the prompt, so that any hit is UCM's.

    Returns the answer, and the number of tokens that UCM loaded from each tier.
    """
    engine.forget()
    before = engine.hits()
    answer = engine.complete(prompt, max_tokens)
    after = engine.hits()
    loaded = {tier: after[tier] - before[tier] for tier in after if after[tier] > before[tier]}
    return answer, loaded


def close(one, other):
    """Whether two answers differ only by rounding, as they do when their batches differ."""
    return one.tokens == other.tokens and one.logprobs == pytest.approx(other.logprobs, abs=1e-3)


def flush(engine):
    """Waits until the engine's private store has written all that the engine has computed."""
    engine.forget()
    assert store_of(engine).ask(messages.Flush())


def prefill(engine, prompt):
    """Runs the prompt on a prefiller, and returns the parameters that a decoder needs for it."""
    reply = engine.post("/v1/completions", {"prompt": prompt, "max_tokens": 1})
    return reply["kv_transfer_params"]
