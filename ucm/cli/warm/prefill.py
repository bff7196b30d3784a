"""Has an engine prefill prompts, and then asks it which of them are stored.

The engine's side is `ucm/connector/features/receipts.py`.
"""

import operator
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Annotated

import msgspec

from ucm import output
from ucm.cli.warm.engine import ApiError, EngineApi
from ucm.cli.warm.prompts import Body, Prompt
from ucm.store.protocol import Tier

# What follows a text can change how its last tokens are cut, so this many are not stored.
UNSETTLED_TOKENS = 2
KEYS_PER_CHECK = 512  # The engine answers for this many keys at a time.
CHECK_TOKENS = 4  # A check lasts this many steps, in which other hosts can answer too.
SETTLE_SECONDS = 3.0  # A chunk that is missing may be on its way, until none has come for so long.
PAUSE_SECONDS = 0.2  # The pause between two rounds of checks.

# These fields of a request only shape its reply, and some would clash with a reply of one token.
_REPLY_FIELDS = (
    *("best_of", "echo", "logprobs", "max_completion_tokens", "min_tokens", "n"),
    *("prompt_logprobs", "stream", "stream_options", "top_logprobs", "use_beam_search"),
)
# These are the fields of a request that vLLM's /tokenize takes.
_TOKENIZE_FIELDS = (
    *("model", "prompt", "messages", "tools", "add_generation_prompt", "add_special_tokens"),
    *("continue_final_message", "chat_template", "chat_template_kwargs", "mm_processor_kwargs"),
)


class Receipt(msgspec.Struct):
    """The chunks that a hit on a prompt's first `tokens` needs."""

    tokens: Annotated[int, msgspec.Meta(ge=0)]
    keys: list[str]


@dataclass
class Outcome:
    """What has become of one prompt."""

    prompt: Prompt
    tokens: int = 0  # The length of the prompt.
    receipt: Receipt = field(default_factory=lambda: Receipt(0, []))
    problem: str = ""  # Why the prompt is not stored. It is empty if it is.
    warning: str = ""  # Why later requests may hit less than is stored.
    tier: Tier = Tier.ABSENT  # The slowest tier that a hit reads from.


def prefill(engine: EngineApi, prompt: Prompt, defaults: Body) -> Outcome:
    """Send one prompt. `defaults` are fields for a request that lacks them, such as its model."""
    outcome = Outcome(prompt)
    try:
        _prefill(engine, outcome, defaults)
    except (ApiError, msgspec.ValidationError) as error:
        outcome.problem = str(error)
    return outcome


def _without_nulls(fields: Body) -> Body:
    """Clients write null for a field that is not set, and that must not hide a default."""
    return {name: value for name, value in fields.items() if value is not None}


def _prefill(engine: EngineApi, outcome: Outcome, defaults: Body) -> None:
    prompt = outcome.prompt
    fields = _without_nulls(prompt.body)
    body = {name: value for name, value in fields.items() if name not in _REPLY_FIELDS}
    params = dict(defaults["kv_transfer_params"])
    if "ucm_label" in msgspec.convert(body.get("vllm_xargs", {}), Body):
        params.pop("label", None)
    params |= _without_nulls(msgspec.convert(body.get("kv_transfer_params", {}), Body))
    params["receipt"] = True
    body = defaults | body | {"max_tokens": 1, "kv_transfer_params": params}

    expected_tokens = None
    if prompt.variant:
        # UCM saves up to a prompt's end, but later requests part from this one before that. They
        # would hit only whole chunks, and with windows or recurrent state perhaps nothing.
        try:
            tokens = _tokenize(engine, body)
            shared = _count_shared(
                tokens, _tokenize(engine, defaults | _without_nulls(prompt.variant))
            )
        except ApiError as error:
            if error.status not in (404, 405):
                raise
        else:
            expected_tokens = len(tokens)
            params.setdefault("max_offload_tokens", max(shared - UNSETTLED_TOKENS, 0))

    reply = engine.call("/v1/chat/completions" if "messages" in body else "/v1/completions", body)
    match reply:
        case {
            "usage": {"prompt_tokens": int(count)},
            "kv_transfer_params": {"ucm_receipt": receipt},
        }:
            outcome.tokens = count
            outcome.receipt = msgspec.convert(receipt, Receipt)
        case _:
            raise ApiError("the reply is not from an engine that runs this release of UCM")
    if not outcome.receipt.keys:
        outcome.problem = "it is shorter than a block, or UCM is not ready; see `ucm status`"
    if prompt.variant and expected_tokens != outcome.tokens:
        outcome.warning = (
            "the engine's /tokenize is out of reach or counts other tokens, "
            "so later requests may hit only whole chunks or checkpoints"
        )


def _tokenize(engine: EngineApi, body: Body) -> list[int]:
    reply = engine.call(
        "/tokenize", {name: body[name] for name in _TOKENIZE_FIELDS if name in body}
    )
    return msgspec.convert(reply.get("tokens"), list[int])


def _count_shared(one: list[int], other: list[int]) -> int:
    """The number of tokens with which both prompts begin."""
    return sum(takewhile(bool, map(operator.eq, one, other)))


def check_stored(engine: EngineApi, model: str, outcomes: Sequence[Outcome]) -> None:
    """Fill in each outcome's tier, or its problem. Call this last: a prompt may evict another."""
    waiting = [outcome for outcome in outcomes if not outcome.problem]
    keys = list(dict.fromkeys(key for outcome in waiting for key in outcome.receipt.keys))
    tiers: dict[str, Tier] = {}  # A key is missing here while the store has not answered for it.
    missing = keys
    deadline = time.monotonic() + SETTLE_SECONDS
    while missing:
        starts = range(0, len(missing), KEYS_PER_CHECK)
        for start in output.progress(starts, "Checking what is stored"):
            tiers |= _ask_tiers(engine, model, missing[start : start + KEYS_PER_CHECK])
        still_missing = [key for key in missing if not tiers.get(key)]
        if len(still_missing) < len(missing):
            deadline = time.monotonic() + SETTLE_SECONDS
        missing = still_missing
        if not missing or time.monotonic() > deadline:
            break
        time.sleep(PAUSE_SECONDS)
    for outcome in waiting:
        _judge(outcome, [tiers.get(key) for key in outcome.receipt.keys])


def _ask_tiers(engine: EngineApi, model: str, keys: list[str]) -> dict[str, Tier]:
    params = {"check_receipt": keys, "max_offload_tokens": 0}
    body = {"model": model, "prompt": "?", "max_tokens": CHECK_TOKENS, "ignore_eos": True}
    match engine.call("/v1/completions", body | {"kv_transfer_params": params}):
        case {"kv_transfer_params": {"ucm_tiers": list(labels)}}:
            by_label = {tier.label: tier for tier in Tier}
            pairs = zip(keys, map(str, labels), strict=False)
            return {key: by_label[label] for key, label in pairs if label in by_label}
    return {}


def _judge(outcome: Outcome, tiers: list[Tier | None]) -> None:
    answered = [tier for tier in tiers if tier is not None]
    if len(answered) < len(tiers):
        outcome.problem = "the store does not say what it holds; `ucm status` shows if it is paused"
    elif Tier.ABSENT in answered:
        outcome.problem = (
            f"{answered.count(Tier.ABSENT):,} of its {len(answered):,} chunks were not saved, "
            "or were evicted again; `ucm status` shows whether the tiers are full"
        )
    else:
        outcome.tier = max(answered)
