"""Times transfers alone, beside matrix products, and beside a busy Python thread."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

from benchmarks.gpu_check.neighbours import Model, hold_the_interpreter, repeating
from benchmarks.gpu_check.rig import Rig
from ucm.bench.results import Group, Results
from ucm.kernels.transfer import TransferFuture

TURNS_BESIDE_MODEL = 3  # In a row, so that they span many of the model's steps.
ROUNDS_PER_PYTHON = 3  # Beside a busy Python thread, a way of many calls takes seconds.


def race(
    rig: Rig, results: Results, title: str, moves: Mapping[str, Callable[[], object]], size: int
) -> None:
    """Each of `moves` blocks until `size` bytes have arrived. The first is the yardstick."""
    model = Model(rig)
    idle = results.group(f"{title}, idle", "GB/s")
    busy = results.group(f"{title}, beside products", "GB/s")
    steps = results.group(f"{title}, the model's step", "ms")
    lost = results.group(f"{title}, model time lost for each GiB", "ms")
    python = results.group(f"{title}, beside Python", "GB/s")

    def turn(group: Group, name: str, times: int = 1) -> None:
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
    """What a synchronous load costs the model's thread and its stream, behind a queued step."""
    model = Model(rig)
    group = results.group(f"{title}, a synchronous load", "ms")
    for _ in range(rig.rounds):
        for _ in range(8):  # It lets the card's clocks rise.
            model.step()
        for _ in range(8):  # About as long as a decode step.
            model.queue_step()
        before, began = rig.mark(), time.perf_counter()
        job = load()
        group.add("the model's thread queues it", 1000 * (time.perf_counter() - began))
        after = rig.mark()
        rig.streams.synchronize(before)
        began = time.perf_counter()
        rig.streams.synchronize(after)
        group.add("the model's stream waits", 1000 * (time.perf_counter() - began))
        if seconds := job.result():
            group.add("the copy", 1000 * seconds)
