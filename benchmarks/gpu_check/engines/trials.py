"""The trials that each contestant's engine goes through. A trial raises if its check fails."""

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.gpu_check.engines.plan import Plan
from benchmarks.gpu_check.report import Report
from ucm.bench.engine import Completion, VllmServer
from ucm.bench.results import BenchmarkError
from ucm.bench.ttft import OWN

PLAIN = "no connector"
SETTLE_SECONDS = 0.3  # A connector gets this long to finish its saves.
CHECKED_TOKENS = 4


class Trials:
    """Runs the trials on the engine of the contestant `name`, and adds the results to `report`.

    `before_hit` is called whenever vLLM's own cache has been emptied.
    """

    def __init__(
        self,
        name: str,
        engine: VllmServer,
        plan: Plan,
        report: Report,
        before_hit: Callable[[], None],
    ) -> None:
        self._name = name
        self._engine = engine
        self._plan = plan
        self._report = report
        self._before_hit = before_hit

    def first_tokens(self, length: int) -> None:
        """Time misses and hits. Each hit's answer must equal that of vLLM's own, bit for bit."""
        plan = self._plan
        name = self._name
        misses = self._report.group(f"First token of a miss, {length} tokens", "ms")
        hits = self._report.group(f"First token of a hit, {length} tokens", "ms")
        for number in range(plan.rounds):
            prompt = plan.tokens(length, "alone", length, number)
            misses.add(name, 1000 * self._ask(prompt).first_token_seconds)
            time.sleep(SETTLE_SECONDS)
            own = self._ask(prompt)
            if name == PLAIN:
                hits.add(OWN, 1000 * own.first_token_seconds)
                continue
            if not number:
                self._check_control(prompt, own)
            self._forget()
            hit = self._ask(prompt)
            _expect_same(hit, own)
            hits.add(name, 1000 * hit.first_token_seconds)

    def concurrent_hits(self) -> None:
        """Check hits that are loaded at the same time.

        Another batch rounds differently, so the answers need only be about as close to those of
        single requests as vLLM's own hits are. The loaded blocks must then give the same bits.
        """
        plan = self._plan
        prompts = [plan.tokens(plan.lengths[n % 2], "together", n) for n in range(plan.clients)]
        self._together(prompts)
        alone = list(map(self._ask, prompts))
        own_error = _mean_error(self._together(prompts), alone)
        self._forget()
        hits = self._together(prompts)
        if [hit.cached_tokens for hit in hits] != [own.cached_tokens for own in alone]:
            raise BenchmarkError("not all prompts hit as far as in vLLM's own cache")
        error = _mean_error(hits, alone)
        if error > 3 * own_error + 0.02:
            raise BenchmarkError(f"log-probabilities are off by {error}, and vLLM's by {own_error}")
        for prompt, own in zip(prompts, alone, strict=True):
            _expect_same(self._ask(prompt), own)

    def only_misses(self) -> None:
        """Measure the throughput when every prompt is new, and so has to be saved."""
        plan = self._plan
        group = self._report.group("Throughput with only misses", "tokens/s")
        for number in range(plan.rounds):
            prompts = [plan.tokens(plan.lengths[1], "miss", number, n) for n in range(plan.clients)]
            began = time.perf_counter()
            self._together(prompts, plan.reply_tokens)
            tokens = plan.clients * (plan.lengths[1] + plan.reply_tokens)
            group.add(self._name, tokens / (time.perf_counter() - began))

    def chats(self) -> None:
        """Time chats whose clients ask as soon as a reply has ended. First turns do not count."""
        plan = self._plan
        name = self._name
        whole = plan.chat_tokens + plan.turns * plan.turn_tokens
        chats = [plan.tokens(whole, "chat", number) for number in range(plan.chats)]
        self._together([chat[: plan.chat_tokens] for chat in chats], 1)
        ends = range(plan.chat_tokens + plan.turn_tokens, whole + 1, plan.turn_tokens)
        prompts = [chat[:end] for end in ends for chat in chats]
        answers = self._together(prompts, plan.reply_tokens)
        for answer in answers:
            self._report.group("Chats, first token", "ms").add(
                name, 1000 * answer.first_token_seconds
            )
            for gap in answer.gaps:
                self._report.group("Chats, time between tokens", "ms").add(name, 1000 * gap)
        cached = sum(answer.cached_tokens for answer in answers) / sum(map(len, prompts))
        self._report.results.notes.append(f"{name}: {cached:.0%} of the chats' tokens were cached.")
        if name == PLAIN and cached > 0.5:
            raise BenchmarkError("the chats do not overflow the device")
        if name != PLAIN and cached < 0.5:
            raise BenchmarkError("most of the chats' tokens missed")

    def _check_control(self, prompt: list[int], own: Completion) -> None:
        """Check that another prompt gives another answer.

        That request also overwrites the blocks that may still hold the KV of `prompt`.
        """
        self._forget()
        if self._ask(self._plan.tokens(len(prompt) - 1, "control") + prompt[-1:]).same_as(own):
            raise BenchmarkError("another prompt gives the same answer, so the check is blind")

    def _forget(self) -> None:
        """Empty vLLM's own cache, so that the next hit must come from the connector."""
        time.sleep(SETTLE_SECONDS)
        self._ask([1, 2, 3])  # A connector may need a step to see that its saves have ended.
        self._engine.forget()
        self._before_hit()
        self._ask([1, 2, 3])  # The first request after a reset does work of its own.

    def _ask(self, prompt: list[int], tokens: int = CHECKED_TOKENS) -> Completion:
        return self._engine.complete(prompt, tokens, ignore_eos=True)

    def _together(
        self, prompts: Sequence[list[int]], tokens: int = CHECKED_TOKENS
    ) -> list[Completion]:
        with ThreadPoolExecutor(self._plan.clients) as clients:
            return list(clients.map(lambda prompt: self._ask(prompt, tokens), prompts))


def _expect_same(hit: Completion, own: Completion) -> None:
    if not own.cached_tokens or hit.cached_tokens != own.cached_tokens:
        raise BenchmarkError(f"{hit.cached_tokens} tokens hit, and {own.cached_tokens} in vLLM")
    if not hit.same_as(own):
        raise BenchmarkError("the answer is not that of vLLM's own hit")


def _mean_error(answers: Sequence[Completion], references: Sequence[Completion]) -> float:
    pairs = zip(answers, references, strict=True)
    return statistics.mean(abs(one.logprobs[0] - other.logprobs[0]) for one, other in pairs)
