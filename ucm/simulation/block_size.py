"""Tells from a trace's lengths how many tokens each of its ids stands for."""

from collections.abc import Sequence

MOONCAKE = 512  # The tokens of a block in Mooncake's traces.
MAX_BLOCK_TOKENS = 1 << 20


def fits(size: int, tokens: int, ids: int) -> bool:
    """Whether a prompt of so many tokens can have so many ids, with blocks of `size`.

    A last, partial block may have an id, and one more id may follow.
    """
    return tokens // size <= ids <= -(-tokens // size) + 1


def infer(prompts: Sequence[tuple[int, int, int]]) -> int:
    """The size of a block, from each prompt's line number, tokens and number of ids.

    Raises ValueError if these leave doubt.
    """
    least, most = 1, MAX_BLOCK_TOKENS
    conflict = ""
    for line, tokens, ids in prompts:
        before = _between(least, most)
        least = max(least, tokens // (ids + 1) + 1)
        most = min(most, (tokens - 1) // (ids - 1)) if ids > 1 else most
        if least > most:
            conflict = f"line {line}: hash_ids must have one id for each {before} of input_length"
            break
    exact = {tokens / ids for _, tokens, ids in prompts if ids > 1}
    usual = {1 << power for power in range(21)}
    usual |= {int(size) for size in exact if len(exact) == 1 and size.is_integer()}
    likely = [size for size in usual if least <= size <= most] if least != most else [least]
    mooncake = all(fits(MOONCAKE, tokens, ids) for _, tokens, ids in prompts)
    mooncake &= any(tokens >= MOONCAKE for _, tokens, _ in prompts)
    if mooncake and (MOONCAKE in likely or len(likely) != 1):
        return MOONCAKE
    if len(likely) == 1:
        return likely[0]
    doubt = f"by its lengths, may have blocks of {_between(least, most)} tokens"
    raise ValueError(conflict or f"{doubt}; say how many with --block-tokens")


def _between(least: int, most: int) -> str:
    if most == MAX_BLOCK_TOKENS:
        return f"{least} or more"
    return str(least) if least == most else f"{least} to {most}"
