"""Times the host registration of one pool by one process and by several, beside the model."""

import subprocess
import sys
import time
from contextlib import ExitStack, closing
from functools import partial

import torch

from benchmarks.gpu_check.neighbours import Model
from benchmarks.gpu_check.rig import Rig
from ucm import paging, runtime
from ucm.bench.results import Results
from ucm.kernels.host_memory import Registration


def time_registration(rig: Rig, results: Results) -> None:
    """Time the registration and the model's stalls. This process is a rank, with the model."""
    model = Model(rig)
    title = f"Registering {rig.registration_bytes >> 20} MiB"
    seconds = results.group(title, "s")
    stalls = results.group(f"{title}, the model's longest step", "ms")
    stalls.add("no registration", 1000 * max(model.step_seconds(partial(time.sleep, 0.5))))
    with open(paging.create_file("ucm-gpu-check", rig.registration_bytes), "rb") as file:

        def together(name: str, own: Registration, others: list[subprocess.Popen[str]]) -> None:
            for other in others:
                assert other.stdin
                other.stdin.close()  # The end of its input tells the process to start.
            first, whole = _register(own)
            seconds.add(f"{name}: all", max([whole, *(float(_answer(o)) for o in others)]))
            seconds.add(f"{name}: the first piece", first)

        trials = {"1 process, new pages": 1, "1 process": 1}
        for name, count in (trials | {f"{rig.processes} processes": rig.processes}).items():
            with ExitStack() as stack:
                others = [
                    stack.enter_context(_rank(rig, file.fileno(), n)) for n in range(1, count)
                ]
                own = stack.enter_context(closing(_registration(file.fileno(), rig.device)))
                for other in others:
                    _answer(other)
                steps = model.step_seconds(partial(together, name, own, others))
                stalls.add(name, 1000 * max(steps))


def _rank(rig: Rig, fd: int, number: int) -> subprocess.Popen[str]:
    device = f"cuda:{number % torch.cuda.device_count()}" if rig.is_card else "cpu"
    command = [sys.executable, "-m", __name__, str(fd), device]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, pass_fds=[fd], text=True)


def _answer(rank: subprocess.Popen[str]) -> str:
    assert rank.stdout
    line = rank.stdout.readline()
    if not line:
        raise RuntimeError("a registering process has ended without an answer")
    return line


def _registration(fd: int, device: torch.device) -> Registration:
    return Registration(torch.frombuffer(paging.map_shared(fd), dtype=torch.uint8), device)


def _register(registration: Registration) -> tuple[float, float]:
    """Return the seconds until the first piece is registered, and those until all are."""
    began = time.perf_counter()
    seconds = []
    for stage in (registration.first, registration.rest):
        if not runtime.spawn(stage).result():
            raise RuntimeError("the driver refused to register the pool")
        seconds.append(time.perf_counter() - began)
    return seconds[0], seconds[1]


def _run_rank(fd: int, device: torch.device) -> None:
    torch.zeros(1, device=device)  # This creates the CUDA context, which must not be timed.
    with closing(_registration(fd, device)) as registration:
        print("ready", flush=True)
        sys.stdin.read()
        print(_register(registration)[1], flush=True)


if __name__ == "__main__":
    _run_rank(int(sys.argv[1]), torch.device(sys.argv[2]))
