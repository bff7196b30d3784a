"""Prompts that an engine has saved to UCM's memory tier, and a check that they hit there."""

from itertools import count

from tests.engine.models import tokens
from tests.engine.serving import ask
from tests.waiting import until

_seeds = count()


def new_prompt():
    """A prompt that no engine has seen. 512 of its tokens can hit."""
    return tokens(513, next(_seeds))


def cached(engine):
    """Return a prompt that UCM's memory now has, and its answer after a hit in vLLM's cache."""

    def attempt():
        prompt = new_prompt()
        engine.complete(prompt, 4)
        own = engine.complete(prompt, 4)
        _, loaded = ask(engine, prompt)
        return loaded == {"memory": 512} and (prompt, own)

    return until(attempt)


def hits(engine, prompt, own):
    """Return whether the prompt hits UCM's memory, and gets exactly the answer `own`."""
    engine.forget()
    before = engine.hits()["memory"]
    answer = engine.complete(prompt, 4)
    return engine.hits()["memory"] - before == 512 and answer.same_as(own)
