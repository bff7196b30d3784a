"""The model and the sizes of a race."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

GIB = 1 << 30

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
}
TINY = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 512,
}


@dataclass(frozen=True)
class Plan:
    """The model's shape, the memory sizes and the workload that all contestants get."""

    title: str
    shape: dict[str, int]
    device_bytes: int  # The weights and the KV cache together may take this much.
    pool_bytes: int
    # Each prompt length is whole chunks plus one token, so that all contestants hit equally far.
    lengths: tuple[int, ...]
    rounds: int
    clients: int  # This many clients ask at the same time.
    chats: int
    chat_tokens: int  # A chat starts with this many tokens.
    turns: int
    turn_tokens: int
    reply_tokens: int

    def tokens(self, count: int, *seed: object) -> list[int]:
        """Return random tokens that depend only on `seed`, so all contestants get the same."""
        return random.Random(repr(seed)).choices(range(10, self.shape["vocab_size"]), k=count)

    @property
    def longest(self) -> int:
        chat = self.chat_tokens + self.turns * self.turn_tokens
        return max(*self.lengths, chat) + self.reply_tokens

    def save_model(self, folder: Path) -> None:
        """Write the model's config and tokenizer. The worker makes up random weights."""
        from tokenizers import Tokenizer, models

        config: dict[str, Any] = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
        config |= {"dtype": "bfloat16", "rope_theta": 5e5, "max_position_embeddings": self.longest}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config | self.shape))
        (folder / "tokenizer_config.json").write_text(
            '{"tokenizer_class": "PreTrainedTokenizerFast"}'
        )
        words = {f"t{number}": number for number in range(self.shape["vocab_size"])}
        Tokenizer(models.WordLevel(words, "t0")).save(str(folder / "tokenizer.json"))


# The device holds about 100,000 tokens. The chats have 245,000, which fill 30 GiB of the pool.
ON_A_CARD = Plan(
    title="Llama 3 8B's shape with random weights",
    shape=LLAMA_3_8B,
    device_bytes=32 * GIB,
    pool_bytes=40 * GIB,
    lengths=(1025, 4097, 8193, 16385, 32769),
    rounds=5,
    clients=8,
    chats=40,
    chat_tokens=5120,
    turns=4,
    turn_tokens=256,
    reply_tokens=64,
)
REHEARSAL = Plan(
    title="A rehearsal, whose figures mean nothing",
    shape=TINY,
    device_bytes=GIB,
    pool_bytes=GIB // 16,
    lengths=(257, 513),
    rounds=1,
    clients=2,
    chats=8,
    chat_tokens=320,
    turns=2,
    turn_tokens=64,
    reply_tokens=3,
)
