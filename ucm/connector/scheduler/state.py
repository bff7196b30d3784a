"""What the scheduler side knows of one request."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from ucm.connector.keys.extra_keys import ExtraKeys
from ucm.connector.keys.hashing import Chain
from ucm.connector.layout.chunks import Span
from ucm.connector.scheduler.load.lookup import Lookup
from ucm.connector.scheduler.params import RequestParams

Block = Any  # vLLM's KVCacheBlock.
Pieces = dict[Span, list[Block]]


@dataclass(eq=False)
class Hold:
    """Blocks that are kept until the tokens before `end` have been computed and accepted."""

    end: int
    pieces: Pieces
    # The request's latest block end. It is saved only if the request finishes there, and holds
    # just the blocks that vLLM is about to free.
    is_tentative: bool = False


@dataclass(eq=False)
class RequestState:
    request: Any
    extra_keys: Future[ExtraKeys]
    params: RequestParams
    chain: Chain | None = None

    # While it waits.
    lookup: Lookup | None = None
    expiries: int = 0
    first_asked: float | None = None
    last_asked: float = 0.0
    promised: int | None = None  # Tokens that a prefiller is publishing, once that has been read.
    read: dict[Span, int] = field(default_factory=dict)  # For it, with the tier.
    asked: int = 0  # Tokens, in vLLM's last question.
    miss: str = "absent"  # Why the last answer was no larger.
    load_failed: bool = False
    loaded: dict[int, int] = field(default_factory=dict)  # Tokens, by tier.

    # While it runs.
    began: int | None = None  # The tokens that it had when it was first run, or resumed.
    saving: bool = True
    page: int = -1  # Of the agenda.
    due: int = 0  # There is nothing new to hold before this token.
    held: int = 0  # Whole chunks of full attention up to here are held, or saved.
    boundary: int = 0  # The last short chunk, window or state that was held.
    saved: int = 0
    holds: list[Hold] = field(default_factory=list)
    tentative: Hold | None = None
    keys: list[bytes] = field(default_factory=list)  # Of its whole chunks so far.
    ends: list[bytes] = field(default_factory=list)  # Of its short chunks, windows and states.

    @property
    def reuses_device(self) -> bool:
        """Whether the request began with tokens that UCM did not load."""
        return (self.began or 0) > sum(self.loaded.values())

    def save_limit(self, lookahead: int) -> int:
        """The tokens that a key of a saved chunk may cover."""
        return min(self.extra_keys.result().limit, self.params.max_offload_tokens + lookahead)

    @property
    def computed(self) -> int:
        """Tokens whose KV is final. vLLM's own count includes those in flight, and drafts."""
        request = self.request
        processed = request.num_computed_tokens - request.num_in_flight_tokens
        return int(min(processed, request.num_tokens))
