"""A real vLLM engine behind `vllm.LLM`, in a process of its own that the fork server starts."""

import logging
import multiprocessing
import os
import signal
import traceback
from contextlib import suppress
from typing import NamedTuple

import cloudpickle

from tests.engine import fork_server
from ucm.bench.engine import transfer_config
from ucm.monitor import labelled

# The engine core stays in the process of `vllm.LLM`, where a test can reach its connector.
ENVIRONMENT = fork_server.ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
ARGUMENTS = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 2048,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 128 << 20,
    "gpu_memory_utilization": 0.1,
    "disable_log_stats": False,
}


class Reply(NamedTuple):
    """An engine's answer to one prompt."""

    tokens: list
    logprobs: list
    cached: int  # The prompt tokens that hit, in vLLM's own cache or in UCM.
    loaded: dict  # The prompt tokens that UCM loaded, by tier.

    @property
    def output(self):
        return self.tokens, self.logprobs


class Forked:
    """A process that runs `target(pipe, arguments)`, where `arguments` are those of `vllm.LLM`.

    `settings` are UCM's. The process first calls `enter`, for example to move to another host.
    """

    def __init__(self, target, model, settings, enter=None, **arguments):
        arguments = {
            "model": str(model),
            **ARGUMENTS,
            "kv_transfer_config": transfer_config({"cpu_size": "64MiB"} | settings),
            **arguments,
        }
        self._pipe, theirs = multiprocessing.Pipe()
        environment = os.environ | ENVIRONMENT
        self._process = fork_server.start(_run, (target, enter, theirs, arguments), environment)
        theirs.close()

    def result(self):
        """Waits until the process ends by itself, and returns what it has sent."""
        self._process.join(300)
        assert self._process.exitcode == 0
        return self._pipe.recv()

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()


class Offline(Forked):
    """An engine that takes calls. At its end, its log must hold no unexpected error of UCM's."""

    def __init__(self, model, settings, **arguments):
        super().__init__(_serve, model, settings, **arguments)
        try:
            self._receive()
        except BaseException:
            self.kill()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            errors = "unexpected error" in self.log()
            self.call(lambda llm: llm.llm_engine.engine_core.shutdown())
        finally:
            self.kill()
        assert not errors

    def call(self, function, *args):
        """Runs `function(llm, *args)` in the engine's process."""
        self._pipe.send_bytes(cloudpickle.dumps((function, args)))
        return self._receive()

    def ask(self, prompt, max_tokens=6, lora=None, **sampling):
        """Sends a prompt, which may hit on whatever vLLM's own prefix cache holds."""
        return self.call(generate, prompt, max_tokens, lora, sampling)

    def ask_afresh(self, prompt, *args, **kwargs):
        """Empties vLLM's own prefix cache and sends a prompt, so that any hit is UCM's."""
        assert self.call(lambda llm: llm.reset_prefix_cache())
        return self.ask(prompt, *args, **kwargs)

    def log(self):
        """All that UCM has logged in the engine's own process."""
        return self.call(_log)

    def _receive(self):
        assert self._pipe.poll(300), "the engine does not answer"
        error, result = cloudpickle.loads(self._pipe.recv_bytes())
        if error:
            raise RuntimeError(error)
        return result


def engine_core(llm):
    return llm.llm_engine.engine_core.engine_core


def connector(llm):
    """The scheduler's side of UCM's connector."""
    return engine_core(llm).scheduler.connector


def totals(llm, name):
    """The totals of one of UCM's counters, by label."""
    return labelled(connector(llm).monitor.totals, name)


def zero_the_pool(llm):
    """Overwrites the memory tier, so that a hit which really reads it gives another output."""
    pool = connector(llm)._scheduler.link.connection.wire.pool
    pool[:] = bytes(len(pool))


_lines = []


def _log(llm):
    return "\n".join(_lines)


def _keep_line(record):
    _lines.append(record.getMessage())
    return True


def _run(target, enter, pipe, arguments):
    if enter:
        enter()
    target(pipe, arguments)


def _serve(pipe, arguments):
    from vllm import LLM

    # A filter collects the lines, because vLLM's set-up of logging would remove a handler.
    logging.getLogger("vllm.ucm").addFilter(_keep_line)
    llm = None
    while True:
        try:
            if llm is None:
                llm = LLM(**arguments)
                result = None
                if arguments.get("pipeline_parallel_size"):
                    # Later stages get their input buffer in a warm-up that eager mode skips.
                    executor = engine_core(llm).model_executor
                    executor.collective_rpc(lambda worker: worker.model_runner.profile_run())
            else:
                function, args = cloudpickle.loads(pipe.recv_bytes())
                result = function(llm, *args)
            pipe.send_bytes(cloudpickle.dumps((None, result)))
        except Exception:  # noqa: BLE001
            pipe.send_bytes(cloudpickle.dumps((traceback.format_exc(), None)))


def _loaded(llm):
    """The prompt tokens that each of UCM's tiers has given so far, by vLLM's own count."""
    name = "vllm:prompt_tokens_cached_by_source"
    tiers = {"host": "memory", "disk": "disk"}
    metrics = [m for m in llm.get_metrics() if m.name == name and m.labels["source"] in tiers]
    return {tiers[metric.labels["source"]]: metric.value for metric in metrics}


def generate(llm, prompt, max_tokens, lora, sampling):
    """Runs in the engine's process. `sampling` overrides the parameters of greedy decoding."""
    from vllm import SamplingParams

    if isinstance(prompt, list):
        prompt = {"prompt_token_ids": prompt}
    params = SamplingParams(
        **{"max_tokens": max_tokens, "temperature": 0, "logprobs": 0, "ignore_eos": True} | sampling
    )
    before = _loaded(llm)
    (result,) = llm.generate(prompt, params, lora_request=lora, use_tqdm=False)
    loaded = {tier: n - before[tier] for tier, n in _loaded(llm).items() if n > before[tier]}
    tokens = [token for output in result.outputs for token in output.token_ids]
    steps = [step for output in result.outputs for step in output.logprobs]
    logprobs = [step[token].logprob for token, step in zip(tokens, steps, strict=True)]
    return Reply(tokens, logprobs, result.num_cached_tokens, loaded)
