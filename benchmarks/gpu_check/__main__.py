"""Checks and races every way to move bytes."""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu_check import correctness
from benchmarks.gpu_check.race import race, time_stall
from benchmarks.gpu_check.registration import time_registration
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.rig import Rig
from ucm.bench.kernels import Case, Workload
from ucm.bench.results import Results
from ucm.kernels import host_memory
from ucm.kernels.layout import OFFSET, CacheSlice
from ucm.kernels.transfer import TransferFuture, Transfers

DEFAULT = "UCM's choice"
SYNCHRONOUS_SHARE = 4  # A quarter of a GiB is what PCIe 5 moves in the default 5 ms.


def run_case(rig: Rig, report: Report, case: Case) -> None:
    with host_memory.scratch_pool(case.size(rig.transfer_bytes), rig.device) as registration:
        if rig.is_card and registration.registered < len(registration.pool):
            raise RuntimeError("the driver refused to register the pool")
        workload = Workload(case, registration.pool, rig.device)
        default = rig.default()
        ways = {DEFAULT: default} | rig.candidates()
        for transfers in ways.values():
            transfers.start([workload.layout], registration)
        report.checks |= {f"At start-up: {name}": why for name, why in default.refused.items()}
        link = default.measure_link(workload.pool) / 1e9
        report.results.notes.append(
            f"{case.title}: {DEFAULT} is {default.name}, and its trial finds {link:.3g} GB/s"
        )
        _race(rig, report.results, workload, _right_ways(rig, report, workload, ways))


def _right_ways(
    rig: Rig, report: Report, workload: Workload, ways: Mapping[str, Transfers]
) -> dict[str, Transfers]:
    title = workload.case.title
    check = partial(correctness.check_loads_before_a_graph, rig, workload, ways[DEFAULT])
    report.attempt(f"{title}: loads before a replayed graph", check)
    right = {}
    for name, transfers in ways.items():
        save = partial(_finish, transfers.save, workload)
        load = partial(_finish, transfers.load, workload)
        check = partial(correctness.check_round_trip, rig, workload, save, load)
        if report.attempt(f"{title}: bytes by {name}", check):
            right[name] = transfers
    return right


def _race(rig: Rig, results: Results, workload: Workload, ways: Mapping[str, Transfers]) -> None:
    streams, size, title = rig.streams, len(workload.pool), workload.case.title
    idle_stream, copy_stream = streams.create(), streams.create()
    host = host_memory.pinned_near(size, rig.device)
    device = streams.allocate(copy_stream, size)

    def one_copy(saving: bool) -> None:
        streams.copy(copy_stream, *((host, device) if saving else (device, host)))
        streams.synchronize(streams.record(copy_stream))

    for saving, kind in ((False, "loads"), (True, "saves")):
        moves = {"one large copy": partial(one_copy, saving)}
        for name, transfers in ways.items():
            move = partial(_finish, transfers.save if saving else transfers.load, workload)
            # Like the large copy, these do not wait for the model's queued steps.
            moves[name] = partial(streams.call, idle_stream, move)
        race(rig, results, f"{title}, {kind}", moves, size)
    if DEFAULT in ways:
        few = workload.runs[workload.runs[:, OFFSET] < size // SYNCHRONOUS_SHARE]
        load = partial(
            ways[DEFAULT].load_for_model, [CacheSlice(workload.layout, few)], workload.pool
        )
        time_stall(rig, results, title, load)


def _finish(
    move: Callable[[Sequence[CacheSlice], torch.Tensor], TransferFuture], workload: Workload
) -> None:
    move(workload.shares, workload.pool).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="with tiny sizes, also on a CPU")
    parser.add_argument("--quick", action="store_true", help="smaller sizes, and fewer samples")
    arguments = parser.parse_args()
    rig = Rig.rehearsal() if arguments.rehearse else Rig.card(arguments.quick)
    where = torch.cuda.get_device_name() if rig.is_card else "a CPU, as a rehearsal"
    report = Report(f"Transfers on {where}, with torch {torch.__version__}", arguments.json)
    for case in rig.cases:
        report.attempt(case.title, partial(run_case, rig, report, case))
    report.attempt("Host registration", partial(time_registration, rig, report.results))
    return 0 if report.show() else 1


if __name__ == "__main__":
    sys.exit(main())
