"""`vllm serve` on the fake card, and the questions that its tests ask."""

import json
import re
from itertools import count

from tests.engine.models import save_model, save_tokenizer, tokens
from tests.fake_gpu import card
from ucm.bench.engine import VllmServer
from ucm.bench.private_store import store_of
from ucm.store import messages

SEATS = 4
SMALL = ["--max-model-len", "1024", "--max-num-batched-tokens", "512", "--max-num-seqs", str(SEATS)]
LENGTH = 385  # A chunk and a half, which are whole blocks, and one token more.
CONTROL_SEEDS = count(1000)


def tiny_model(folder, architecture="llama", **changes):
    save_tokenizer(save_model(folder, architecture, **{"num_hidden_layers": 2} | changes))
    return folder


class FakeCardEngine(VllmServer):
    """vLLM keeps its defaults, but for the sizes and for what would compile GPU code."""

    def __init__(self, model, settings, *arguments, compiles=False):
        """With `compiles`, torch.compile splits the model for vLLM's piecewise CUDA graphs."""
        compilation = card.TRACE_ONLY if compiles else card.NO_COMPILATION
        flags = [*SMALL, *card.VLLM_FLAGS, "-cc", json.dumps(compilation), *arguments]
        settings = {"cpu_size": "64MiB", "disk_size": 0} | settings
        super().__init__(str(model), settings, model.with_suffix(".log"), flags, card.environment())

    def ask(self, prompt):
        """The answer, and what UCM loaded for it: tokens by tier, and loads by mode."""
        before = self._counts()
        answer = self.complete(prompt, 3, ignore_eos=True)
        after = self._counts()
        return answer, {name: n - before[name] for name, n in after.items() if n > before[name]}

    def prefill(self, prompt):
        """Returns the answer of vLLM's own hit, once the prompt has been saved."""
        miss, loaded = self.ask(prompt)
        assert not miss.cached_tokens and not loaded
        own, loaded = self.ask(prompt)
        assert own.cached_tokens and not loaded
        self.forget()  # It waits for the saves.
        assert store_of(self).ask(messages.Flush())
        return own

    def ask_afresh(self, prompt, own):
        """Returns what UCM loaded, if the answer is that of vLLM's own hit. First a control that
        differs takes the blocks which may still hold the prompt."""
        self.forget()
        control, _ = self.ask(tokens(len(prompt) - 1, next(CONTROL_SEEDS)) + prompt[-1:])
        assert not control.same_as(own)
        self.forget()
        hit, loaded = self.ask(prompt)
        assert hit.cached_tokens == own.cached_tokens and hit.same_as(own)
        return loaded

    def assert_healthy(self):
        log = self.log.read_text()
        assert re.search("UCM is on: .* native CUDA kernel", log)
        assert "falls back" not in log and "was misused" not in log
        assert not self.metric("ucm_faults_total")

    def _counts(self):
        modes = {
            mode: self.metric("ucm_loads_total", f'mode="{mode}"') for mode in ("sync", "async")
        }
        return self.hits() | modes
