"""Checks every method of moving bytes, and times the methods against each other."""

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
# A synchronous load is timed on a quarter of the pool. A quarter of a GiB is what PCIe 5 moves in
# the default budget of 5 ms.
SYNCHRONOUS_DIVISOR = 4


def run_case(rig: Rig, report: Report, case: Case) -> None:
    """Check and time all methods on one shape of cache."""
    with host_memory.scratch_pool(case.size(rig.transfer_bytes), rig.device) as registration:
        if rig.is_card and registration.registered < len(registration.pool):
            raise RuntimeError("the driver refused to register the pool")
        workload = Workload(case, registration.pool, rig.device)
        default = rig.default()
        methods = {DEFAULT: default} | rig.candidates()
        for transfers in methods.values():
            transfers.start([workload.layout], registration)
        report.checks |= {f"At start-up: {name}": why for name, why in default.refused.items()}
        link = default.measure_link(workload.pool) / 1e9
        report.results.notes.append(
            f"{case.title}: {DEFAULT} is {default.name}, and its trial finds {link:.3g} GB/s"
        )
        _race(rig, report.results, workload, _correct_methods(rig, report, workload, methods))


def _correct_methods(
    rig: Rig, report: Report, workload: Workload, methods: Mapping[str, Transfers]
) -> dict[str, Transfers]:
    """Check each method's bytes, and return the methods that pass."""
    title = workload.case.title
    check = partial(correctness.check_loads_before_a_graph, rig, workload, methods[DEFAULT])
    report.attempt(f"{title}: loads before a replayed graph", check)
    right = {}
    for name, transfers in methods.items():
        save = partial(_finish, transfers.save, workload)
        load = partial(_finish, transfers.load, workload)
        check = partial(correctness.check_round_trip, rig, workload, save, load)
        if report.attempt(f"{title}: bytes by {name}", check):
            right[name] = transfers
    return right


def _race(rig: Rig, results: Results, workload: Workload, methods: Mapping[str, Transfers]) -> None:
    streams = rig.streams
    size = len(workload.pool)
    title = workload.case.title
    idle_stream = streams.create()
    copy_stream = streams.create()
    host = host_memory.pinned_near(size, rig.device)
    device = streams.allocate(copy_stream, size)

    def one_copy(saving: bool) -> None:
        if saving:
            streams.copy(copy_stream, host, device)
        else:
            streams.copy(copy_stream, device, host)
        streams.synchronize(streams.record(copy_stream))

    for saving, kind in ((False, "loads"), (True, "saves")):
        moves = {"one large copy": partial(one_copy, saving)}
        for name, transfers in methods.items():
            move = partial(_finish, transfers.save if saving else transfers.load, workload)
            # Like the large copy, these do not wait for the model's queued steps.
            moves[name] = partial(streams.call, idle_stream, move)
        race(rig, results, f"{title}, {kind}", moves, size)
    if DEFAULT in methods:
        few = workload.runs[workload.runs[:, OFFSET] < size // SYNCHRONOUS_DIVISOR]
        slices = [CacheSlice(workload.layout, few)]
        load = partial(methods[DEFAULT].load_for_model, slices, workload.pool)
        time_stall(rig, results, title, load)


def _finish(
    move: Callable[[Sequence[CacheSlice], torch.Tensor], TransferFuture], workload: Workload
) -> None:
    move([CacheSlice(workload.layout, workload.runs)], workload.pool).result()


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
