"""The fork server imports this module, so that no engine has to import these modules again.

Nothing else should import it, because it freezes the garbage collector's heap.
"""

import gc
import importlib

MODULES = [
    "vllm.entrypoints.llm",
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.serve",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.v1.core.sched.scheduler",
    "vllm.v1.worker.cpu_worker",
    "ucm.connector.connector",
]

for name in MODULES:
    importlib.import_module(name)

# vLLM collects garbage six times in an engine's life. Each collection would take a third of a
# second to walk through what was just imported.
gc.freeze()
