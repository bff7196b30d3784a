"""Checks and races every path. The JSON is written anew after each part, so that a run which is cut
short leaves what it has found."""

import argparse
import json
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu_check import correctness
from benchmarks.gpu_check.race import race, time_stall
from benchmarks.gpu_check.registration import time_registration
from benchmarks.gpu_check.rig import Rig
from ucm.bench.kernels import Case, Workload
from ucm.bench.results import Results, say
from ucm.kernels import host_memory
from ucm.kernels.device import DeviceTransfers
from ucm.kernels.layout import OFFSET
from ucm.kernels.paths.path import Transfer

DEFAULT = "UCM's choice"
SYNCHRONOUS_SHARE = 4  # A quarter of a GiB is what PCIe 5 moves in the default 5 ms.


class Report:
    def __init__(self, title: str, path: Path) -> None:
        self.results, self._path = Results(title), path
        self.checks: dict[str, str] = {}  # "ok", or what went wrong.

    def attempt(self, name: str, work: Callable[[], object]) -> bool:
        say(name)
        self.checks[name] = "did not end"
        self._write()
        try:
            work()
            self.checks[name] = "ok"
        except Exception as error:  # noqa: BLE001 - It is the finding, and other paths may work.
            self.checks[name] = repr(error)
            traceback.print_exc()
        self._write()
        return self.checks[name] == "ok"

    def _write(self) -> None:
        self.results.write_json(self._path)
        whole = json.loads(self._path.read_text()) | {"checks": self.checks}
        self._path.write_text(json.dumps(whole, indent=1) + "\n")


def run_case(rig: Rig, report: Report, case: Case) -> None:
    with host_memory.scratch_pool(case.size(rig.transfer_bytes), rig.device) as registration:
        if rig.is_card and registration.registered < len(registration.pool):
            raise RuntimeError("the driver refused to register the pool")
        workload = Workload(case, registration.pool, rig.device)
        transfers = DeviceTransfers(rig.kernel, rig.streams)
        transfers.use(registration)
        transfers.warm_up(workload.layout, workload.pool)
        report.checks |= {f"At start-up: {name}": why for name, why in transfers.refused.items()}
        link = transfers.measure_link(workload.pool) / 1e9
        report.results.notes.append(f"{case.title}: the trial at start-up finds {link:.3g} GB/s")
        _check_and_race(rig, report, workload, transfers)


def _check_and_race(
    rig: Rig, report: Report, workload: Workload, transfers: DeviceTransfers
) -> None:
    layout, runs, pool, title = workload.layout, workload.runs, workload.pool, workload.case.title
    paths, streams = rig.paths(workload), rig.streams
    idle_stream, copy_stream = streams.create(), streams.create()

    def move(name: str, saving: bool, follows_model: bool) -> None:
        after = rig.mark() if follows_model else streams.record(idle_stream)
        if name == DEFAULT:
            (transfers.save if saving else transfers.load)(layout, runs, pool, after)
        else:
            paths[name].run(Transfer(layout, runs, pool, after, saving))

    right = []
    for name in [DEFAULT, *paths]:
        save, load = (partial(move, name, saving, True) for saving in (True, False))
        check = partial(correctness.check_round_trip, rig, workload, save, load)
        if report.attempt(f"{title}: bytes by {name}", check):
            right.append(name)
    check = partial(correctness.check_loads_before_a_graph, rig, workload, transfers)
    report.attempt(f"{title}: loads before a replayed graph", check)

    host = host_memory.pinned_near(len(pool), rig.device)
    device = streams.allocate(copy_stream, len(pool))

    def one_copy(saving: bool) -> None:
        streams.copy(copy_stream, *((host, device) if saving else (device, host)))
        streams.synchronize(streams.record(copy_stream))

    for saving, kind in ((False, "loads"), (True, "saves")):
        moves = {"one large copy": partial(one_copy, saving)}
        moves |= {name: partial(move, name, saving, False) for name in right}
        race(rig, report.results, f"{title}, {kind}", moves, len(pool))
    few = runs[runs[:, OFFSET] < len(pool) // SYNCHRONOUS_SHARE]
    time_stall(rig, report.results, title, partial(transfers.load_for_model, layout, few, pool))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny sizes")
    parser.add_argument("--quick", action="store_true", help="smaller sizes, and fewer samples")
    arguments = parser.parse_args()
    rig = Rig.rehearsal() if arguments.rehearse else Rig.card(arguments.quick)
    where = torch.cuda.get_device_name() if rig.is_card else "a CPU, as a rehearsal"
    report = Report(f"Transfers on {where}, with torch {torch.__version__}", arguments.json)
    for case in rig.cases:
        report.attempt(case.title, partial(run_case, rig, report, case))
    report.attempt("Host registration", partial(time_registration, rig, report.results))
    print(report.results.table())
    failures = {name: found for name, found in report.checks.items() if found != "ok"}
    for name, found in failures.items():
        print(f"FAILED {name}: {found}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
