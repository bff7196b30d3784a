"""Gives the CPU engine a GPU's step time, and counts the steps that a request waits."""

import time

from vllm import SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler

STEP_SECONDS = 0.02
ARGUMENTS = {"scheduler_cls": f"{__name__}.PacedScheduler"}


class PacedScheduler(Scheduler):
    """No step that computes ends sooner than `STEP_SECONDS` after it was scheduled."""

    steps = 0  # The steps so far that have computed something.
    newest_ran_in = 0  # The step in which the latest request was first scheduled.

    def schedule(self, *args):
        output = super().schedule(*args)
        self._ends_at = time.monotonic()
        if output.total_num_scheduled_tokens:
            self._ends_at += STEP_SECONDS
            self.steps += 1
        if output.scheduled_new_reqs:
            self.newest_ran_in = self.steps
        return output

    def update_from_output(self, scheduler_output, model_runner_output):
        time.sleep(max(self._ends_at - time.monotonic(), 0))
        return super().update_from_output(scheduler_output, model_runner_output)


def beside_decoding(llm, prompt):
    """Sends a prompt while another request decodes. It runs in the engine's process.

    Returns three things: the steps from the request's arrival up to and including the first that
    computes it, its cached tokens, and its first token with that token's log-probability.
    """
    engine = llm.llm_engine
    scheduler = engine.engine_core.engine_core.scheduler
    endless = SamplingParams(max_tokens=1000, ignore_eos=True, temperature=0)
    neighbour = engine.add_request("neighbour", {"prompt_token_ids": [5, 6, 7]}, endless)
    for _ in range(5):
        engine.step()
    one_token = SamplingParams(max_tokens=1, temperature=0, logprobs=0)
    engine.add_request("asked", {"prompt_token_ids": prompt}, one_token)
    arrived = scheduler.steps
    finished = []
    while not finished:
        finished = [output for output in engine.step() if output.finished]
    engine.abort_request([neighbour], internal=True)
    (reply,) = finished
    (output,) = reply.outputs
    answer = (output.token_ids[0], output.cumulative_logprob)
    return scheduler.newest_ran_in - arrived, reply.num_cached_tokens, answer
