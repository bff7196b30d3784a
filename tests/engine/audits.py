"""Functions that run in an `Offline` engine's process, and read what its audits have found."""

from tests.engine.offline import connector, totals
from ucm.connector.features.audit.audit import Auditor


def audited(llm):
    """Steps the engine until every comparison has ended. Returns the audited chunks by outcome."""
    (auditor,) = connector(llm)._scheduler.observers.of_kind(Auditor)
    while auditor.comparisons.busy():
        llm.llm_engine.step()
    return totals(llm, "audited_chunks")


def run_batch(llm, prompts):
    """Runs the prompts as one batch with vLLM's own cache emptied, and returns as `audited`."""
    from vllm import SamplingParams

    assert llm.reset_prefix_cache()
    batch = [{"prompt_token_ids": prompt} for prompt in prompts]
    llm.generate(batch, SamplingParams(max_tokens=8, temperature=0), use_tqdm=False)
    return audited(llm)
