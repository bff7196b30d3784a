"""The checks of `ucm doctor` that need vLLM or torch.

They run in a process of their own, so that a broken install cannot end the command. That process
prints each finding as JSON, on a line that starts with `MARK`.
"""

import json
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

MARK = "ucm checkup "
REBUILD = "Install a C++ compiler, then UCM again with --force-reinstall --no-cache-dir"

Finding = tuple[str, str, str, str]  # The topic, the status, what was found, and the fix.


def check_vllm() -> Iterator[Finding]:
    """Check that UCM has been tested with the installed vLLM."""
    from ucm.connector import compat

    tested = ", ".join(compat.TESTED)
    if compat.is_tested():
        yield "vLLM", "ok", compat.VERSION, ""
    else:
        yield "vLLM", "warning", f"{compat.VERSION} is untested", f"UCM is tested with {tested}"


def check_patches() -> Iterator[Finding]:
    """Check that UCM's patches fit, by applying them to an engine core that is not started."""
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.abstract import Executor

    from ucm.connector import compat, connector
    from ucm.connector.patches.engine import Engine

    core = object.__new__(EngineCore)
    idle = dict.fromkeys([*Executor.__abstractmethods__, "__del__"], lambda _: None)
    core.model_executor = object.__new__(type("Idle", (Executor,), idle))
    engine = Engine(core, None, None)
    object.__new__(connector.UCMConnector).patch(engine)
    if compat.IS_LEGACY:
        from ucm.connector.patches import legacy

        object.__new__(legacy.LegacyConnector).patch_scheduler(engine, object.__new__(Scheduler))
    yield "patches", "ok", ", ".join(engine.patches), ""


def check_device() -> Iterator[Finding]:
    """Check that the kernels move the right bytes on this host's device."""
    import torch

    if torch.cuda.is_available():
        yield from _check_transfers(torch.device("cuda", 0))
    else:
        yield from _check_cpu_kernel()


def _check_cpu_kernel() -> Iterator[Finding]:
    import torch

    from ucm.kernels.kernel import best_kernel
    from ucm.kernels.layout import Layout, Place

    kernel = best_kernel(torch.device("cpu"))
    cache = torch.arange(256).to(torch.uint8).view(4, 4, 16)
    layout = Layout.dense([cache])
    buffer = torch.zeros_like(cache).view(-1)
    kernel.gather(layout, layout.by_block_table([3, 2, 1, 0], Place(0, 16)), buffer)
    found = f"{kernel.name} on cpu"
    if not torch.equal(buffer, cache.flip(0).view(-1)):
        yield "kernels", "problem", f"{found} moved the wrong bytes", "Do not use UCM; report this"
    elif kernel.name != "torch":
        yield "kernels", "ok", found, ""
    else:
        found = "the slower torch fallback: the native kernel was not built, for want of a compiler"
        yield "kernels", "warning", found, REBUILD
    yield "pinned memory", "ok", "not used without a CUDA or ROCm device", ""


def _check_transfers(device: "torch.device") -> Iterator[Finding]:
    """Run the self-check of an engine's start-up, which raises if no method moves bytes."""
    from ucm.kernels import host_memory
    from ucm.kernels.device import device_transfers
    from ucm.kernels.kernel import has_native_module

    transfers = device_transfers(device)
    with host_memory.scratch_pool(64 << 20, device) as registration:
        transfers.start([], registration)
        is_pinned = registration.registered > 0
    found = f"{transfers.name} on {device.type}"
    if transfers.refused:
        yield (
            "kernels",
            "warning",
            f"{found}, as faster ways fail: {transfers.refused}",
            "Report this",
        )
    elif host_memory.is_nvidia(device) and not has_native_module():
        yield "kernels", "warning", f"{found}: the faster native engine was not built", REBUILD
    elif transfers.name == "torch":
        yield "kernels", "warning", "the slower torch fallback", "Install triton"
    else:
        yield "kernels", "ok", found, ""
    if is_pinned:
        yield "pinned memory", "ok", "the driver pins shared memory", ""
    else:
        fix = "Raise `ulimit -l`; for Docker, add --ulimit memlock=-1"
        yield "pinned memory", "warning", "the driver refused, so transfers will be slower", fix


def main() -> None:
    checks = {"vLLM": check_vllm, "patches": check_patches} if find_spec("vllm") else {}
    for topic, check in (checks | {"kernels": check_device}).items():
        try:
            findings = list(check())
        except Exception as error:  # noqa: BLE001 - Any error is a finding to report.
            fix = "Install UCM beside a working vLLM from 0.9.1 to 0.36"
            findings = [(topic, "problem", f"{type(error).__name__}: {error}", fix)]
        for finding in findings:
            print(f"\n{MARK}{json.dumps(finding)}", flush=True)


if __name__ == "__main__":
    main()
