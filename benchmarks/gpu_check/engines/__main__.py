"""Races vLLM without a connector, with UCM and with vLLM's own two offloading connectors.

A call ends within ten minutes. It keeps each contestant's results, and the next call goes on with
those that have none. It exits with 1 if a check has failed, and with 3 if contestants are left.
Flags that are not listed here go to `vllm serve`.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.gpu_check.engines.contestants import CONTESTANTS, race
from benchmarks.gpu_check.engines.plan import ON_A_CARD, REHEARSAL, Plan
from benchmarks.gpu_check.report import Report
from ucm.bench.results import say

CALL_SECONDS = 540  # Of ten minutes, this leaves one for unpacking and for the plot.
CONTESTANT_SECONDS = 200  # No further contestant starts with less time left than this.
UNFINISHED = 3  # This exit status says that contestants are left.
# UCM goes first, so that it gets measured even if the card is available only briefly.
ORDER = ["ucm", "offloading", "simple", "none", "ucm-disk"]
# The fake card's memory is far too large for the rehearsal's chats to overflow it.
REHEARSAL_FLAGS = ["--max-num-seqs", "2", "--max-num-batched-tokens", "512"]
REHEARSAL_FLAGS += ["--block-size", "64", "--num-gpu-blocks-override", "24"]


def main() -> int:
    arguments, more_flags = _parse()
    plan: Plan = REHEARSAL if arguments.rehearse else ON_A_CARD
    card = torch.cuda.get_device_name()
    kept = arguments.keep / ("rehearsal" if arguments.rehearse else "card")
    model = kept / "model"
    plan.save_model(model)
    flags = ["--gpu-memory-utilization", f"{plan.device_bytes / _card_bytes():.3f}"]
    if arguments.rehearse:
        flags += REHEARSAL_FLAGS
    flags += more_flags
    files = {key: kept / f"{key}.json" for key in CONTESTANTS}

    deadline = time.monotonic() + CALL_SECONDS
    for stop in (signal.SIGALRM, signal.SIGTERM):
        # Raising KeyboardInterrupt unwinds the stack, which ends the engine too.
        signal.signal(stop, signal.default_int_handler)
    signal.alarm(CALL_SECONDS)
    waiting = list(arguments.only or [key for key in ORDER if not _has_ended(files[key])])
    try:
        while waiting and deadline - time.monotonic() > CONTESTANT_SECONDS:
            name = CONTESTANTS[waiting[0]]
            own = Report("", files[waiting[0]])
            log = arguments.json.with_name(f"{waiting[0]}.log")
            own.attempt(name, partial(race, name, plan, model, flags, log, own))
            waiting.pop(0)
    except KeyboardInterrupt:
        say("Stopped")
    signal.alarm(0)

    versions = f"vLLM {metadata.version('vllm')}, torch {torch.__version__}"
    report = Report(f"{plan.title}\n{card}, {versions}", arguments.json)
    for file in filter(Path.exists, files.values()):
        report.include(file)
    has_passed = _publish(report, arguments.json.with_suffix(".png"))
    if waiting:
        print(f"Call again for: {' '.join(waiting)}")
        return UNFINISHED
    return 0 if has_passed else 1


def _parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        "scripts/gpu-check --engine", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--json", type=Path, required=True, help="the plot and logs go beside it")
    parser.add_argument("--only", nargs="+", choices=ORDER, help="run these, also if they have run")
    parser.add_argument("--rehearse", action="store_true", help="with tiny sizes")
    keep = Path(tempfile.gettempdir(), f"ucm-gpu-check-{os.getuid()}")
    parser.add_argument("--keep", type=Path, default=keep, help="the folder for results so far")
    return parser.parse_known_args()


def _card_bytes() -> int:
    return int(torch.cuda.get_device_properties(0).total_memory)


def _has_ended(file: Path) -> bool:
    return file.exists() and "did not end" not in json.loads(file.read_text())["checks"].values()


def _publish(report: Report, plot: Path) -> bool:
    report.results.groups = [group for group in report.results.groups if group.samples]
    report.write()
    if not find_spec("matplotlib"):
        say("There is no plot, because matplotlib is not installed")
    elif report.results.groups:
        report.results.write_plot(plot)
    return report.show()


if __name__ == "__main__":
    sys.exit(main())
