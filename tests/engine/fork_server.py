"""Starts processes by forking one that has already imported vLLM.

Importing vLLM is nine tenths of the time that a tiny engine needs to start. A forked process has
never run an engine, so a restart through the fork server is a real one.
"""

import gc
import multiprocessing
import os
import threading
from multiprocessing import forkserver
from unittest.mock import patch

from ucm.bench.engine import ONE_CORE

# torch reads these variables when it is imported. An engine gets one core, because OpenMP's threads
# do not survive a fork.
ENVIRONMENT = ONE_CORE | {"TORCH_COMPILE_DISABLE": "1"}

_starting = threading.Lock()


def start(target, arguments, environment):
    """Returns a `multiprocessing.Process` that runs `target(*arguments)` in a session of its own.

    `environment` holds all of the new process's variables.
    """
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_run, args=(target, arguments, environment | ENVIRONMENT))
    with _starting:
        context.set_forkserver_preload(["tests.engine.preload"])
        with patch.dict(os.environ, ENVIRONMENT):
            forkserver.ensure_running()
        process.start()
    return process


def _run(target, arguments, environment):
    from vllm import envs
    from vllm.model_executor.models import registry

    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    # vLLM is to fork its own processes too. The CPU platform would overwrite the variable itself.
    envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
    # vLLM inspects each new architecture in a fresh interpreter, which imports vLLM once more.
    registry._run_in_subprocess = lambda inspect: inspect()
    # At shutdown vLLM would thaw the heap that preload.py froze, and walk through all of it.
    gc.unfreeze = lambda: None
    target(*arguments)
