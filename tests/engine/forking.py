"""A real `vllm serve` that forks its processes, and so imports vLLM once instead of once in each.

That halves a start on any version of vLLM. On 0.32, `PreloadedEngine` is quicker still.
"""

from ucm.bench.engine import ONE_CORE, VllmServer


class ForkingEngine(VllmServer):
    """It runs on one core, because OpenMP's threads do not survive a fork."""

    LAUNCHER = ("-P", __file__)

    def __init__(self, model, settings, log, arguments=(), environment=None, role="kv_both"):
        super().__init__(model, settings, log, arguments, ONE_CORE | (environment or {}), role)


if __name__ == "__main__":
    from vllm import envs
    from vllm.entrypoints.cli.main import main

    # Setting the variable would not do, because the CPU platform overwrites it.
    envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
    main()
