"""A real vLLM engine behind `vllm.LLM`, in a process of its own.

The processes are forked from one that has imported vLLM, which makes a start four times quicker.
"""

import logging
import multiprocessing
import os
import signal
import traceback
from contextlib import suppress
from typing import NamedTuple

import cloudpickle

from ucm.bench.engine import transfer_config

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
}
ARGUMENTS = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 2048,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 128 << 20,
    "gpu_memory_utilization": 0.1,
    "disable_log_stats": False,
}
_PRELOAD = ["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker", "ucm.connector.connector"]


class Reply(NamedTuple):
    tokens: list
    logprobs: list
    cached: int
    loaded: dict  # Tokens, by UCM's tier.

    @property
    def output(self):
        return self.tokens, self.logprobs


class Forked:
    """A process that is given vLLM's arguments. It calls `enter` first, to move to another host."""

    def __init__(self, target, model, settings, enter=None, **arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOAD)
        arguments = {
            "model": str(model),
            **ARGUMENTS,
            "kv_transfer_config": transfer_config({"cpu_size": "64MiB"} | settings),
            **arguments,
        }
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_run, args=(target, enter, theirs, arguments))
        before = os.environ.copy()
        os.environ.update(ENVIRONMENT)
        try:
            self._process.start()
        finally:
            os.environ.clear()
            os.environ.update(before)
        theirs.close()

    def result(self):
        """What the process has sent, once it has ended by itself."""
        self._process.join(300)
        assert self._process.exitcode == 0
        return self._pipe.recv()

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()


class Offline(Forked):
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
        """Run `function(llm, *args)` in the engine's process."""
        self._pipe.send_bytes(cloudpickle.dumps((function, args)))
        return self._receive()

    def ask(self, prompt, max_tokens=6, lora=None, **sampling):
        """With whatever vLLM's own prefix cache holds."""
        return self.call(generate, prompt, max_tokens, lora, sampling)

    def ask_afresh(self, prompt, *args, **kwargs):
        """With vLLM's own prefix cache emptied first, so that any hit is UCM's."""
        assert self.call(lambda llm: llm.reset_prefix_cache())
        return self.ask(prompt, *args, **kwargs)

    def log(self):
        return self.call(_log)

    def _receive(self):
        assert self._pipe.poll(300), "the engine does not answer"
        error, result = cloudpickle.loads(self._pipe.recv_bytes())
        if error:
            raise RuntimeError(error)
        return result


def connector(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler.connector


def zero_the_pool(llm):
    pool = connector(llm)._scheduler.link.connection.wire.pool
    pool[:] = bytes(len(pool))


_lines = []


def _log(llm):
    return "\n".join(_lines)


def _run(target, enter, pipe, arguments):
    from vllm.v1.executor import multiproc_executor

    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
    os.setsid()
    if enter:
        enter()
    target(pipe, arguments)


def _serve(pipe, arguments):
    from vllm import LLM

    # A filter, because vLLM's set-up of logging removes handlers.
    logging.getLogger("vllm.ucm").addFilter(lambda line: not _lines.append(line.getMessage()))
    llm = None
    while True:
        try:
            if llm is None:
                llm, result = LLM(**arguments), None
                if arguments.get("pipeline_parallel_size"):
                    # Later stages get their input buffer in a warm-up that eager mode skips.
                    executor = llm.llm_engine.engine_core.engine_core.model_executor
                    executor.collective_rpc(lambda worker: worker.model_runner.profile_run())
            else:
                function, args = cloudpickle.loads(pipe.recv_bytes())
                result = function(llm, *args)
            pipe.send_bytes(cloudpickle.dumps((None, result)))
        except Exception:  # noqa: BLE001
            pipe.send_bytes(cloudpickle.dumps((traceback.format_exc(), None)))


def _loaded(llm):
    name, tiers = "vllm:prompt_tokens_cached_by_source", {"host": "memory", "disk": "disk"}
    metrics = [m for m in llm.get_metrics() if m.name == name and m.labels["source"] in tiers]
    return {tiers[metric.labels["source"]]: metric.value for metric in metrics}


def generate(llm, prompt, max_tokens, lora, sampling):
    from vllm import SamplingParams

    prompt = {"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt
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
