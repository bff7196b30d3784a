"""Times transfers alone, beside matrix products, and beside a busy Python thread."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

from benchmarks.gpu_check.neighbours import Model, hold_the_interpreter, repeating
from benchmarks.gpu_check.rig import Rig
from ucm.bench.results import Comparison, Results
from ucm.kernels.transfer import TransferFuture

TURNS_BESIDE_MODEL = 3  # This many transfers run in a row, to span many of the model's steps.
# Only one round in this many runs beside a busy Python thread, where a method that makes many calls
# takes seconds.
ROUNDS_PER_PYTHON = 3


def race(
    rig: Rig, results: Results, title: str, moves: Mapping[str, Callable[[], object]], size: int
) -> None:
    """Time each of `moves`, which blocks until `size` bytes arrive. The first is the baseline."""
    model = Model(rig)
    idle = results.group(f"{title}, idle", "GB/s")
    busy = results.group(f"{title}, beside products", "GB/s")
    steps = results.group(f"{title}, the model's step", "ms")
    lost = results.group(f"{title}, model time lost for each GiB", "ms")
    python = results.group(f"{title}, beside Python", "GB/s")

    def turn(group: Comparison, name: str, times: int = 1) -> None:
        began = time.perf_counter()
        for _ in range(times):
            moves[name]()
        group.add(name, times * size / (time.perf_counter() - began) / 1e9)

    def beside_model(name: str, work: Callable[[], object]) -> list[float]:
        seconds = model.step_seconds(work)
        steps.add(name, 1000 * statistics.mean(seconds))
        return seconds

    for move in moves.values():
        move()
    for number in range(rig.rounds):
        for name in moves:
            turn(idle, name)
        alone = statistics.mean(beside_model("no transfer", partial(time.sleep, 0.1)))
        for name in moves:
            seconds = beside_model(name, partial(turn, busy, name, TURNS_BESIDE_MODEL))
            extra = sum(seconds) - alone * len(seconds)
            lost.add(name, 1000 * extra / (TURNS_BESIDE_MODEL * size / (1 << 30)))
        if number % ROUNDS_PER_PYTHON == 0:
            with repeating(hold_the_interpreter):
                for name in moves:
                    turn(python, name)


def time_stall(rig: Rig, results: Results, title: str, load: Callable[[], TransferFuture]) -> None:
    """Time what a synchronous load behind a queued step costs the model's thread and stream."""
    model = Model(rig)
    group = results.group(f"{title}, a synchronous load", "ms")
    for _ in range(rig.rounds):
        for _ in range(8):  # These steps let the card's clocks rise.
            model.step()
        for _ in range(8):  # These take about as long as one decode step of a real model.
            model.queue_step()
        before = rig.mark()
        began = time.perf_counter()
        job = load()
        group.add("the model's thread queues it", 1000 * (time.perf_counter() - began))
        after = rig.mark()
        rig.streams.synchronize(before)
        began = time.perf_counter()
        rig.streams.synchronize(after)
        group.add("the model's stream waits", 1000 * (time.perf_counter() - began))
        seconds = job.result()
        if seconds:
            group.add("the copy", 1000 * seconds)
