"""`ucm doctor`: whether UCM can work here, and how to mend what is in the way.

Each check yields findings: a topic, a verdict ("ok", "warning" or "problem"), what was found, and
the fix. A check that takes `suggested` also adds to it the settings that would suit this machine.
"""

import argparse
import errno
import fcntl
import json
import mmap
import os
import re
import resource
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import TimeoutError as FutureTimeout
from dataclasses import replace
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from ucm import runtime
from ucm.bench.results import say
from ucm.cli import wear
from ucm.cli.common import (
    DISTRIBUTION,
    PROBLEM,
    Commands,
    add_command,
    add_settings,
    settings_from,
    show,
)
from ucm.cli.help import add_examples
from ucm.cli.peers import check_peers
from ucm.connector.diagnostics import doctor
from ucm.connector.diagnostics.doctor import Finding
from ucm.output import BAD, GOOD, TITLE, WARNING, Cell, Part, Styled, Table
from ucm.settings import MIB, SettingError, Settings, cache_home, format_size
from ucm.store import StoreError, config, host, messages
from ucm.store.core.remote import backends
from ucm.store.core.remote.tier import name_of
from ucm.store.key_file import read_keys
from ucm.store.running import Store

ENGINE_CHECK_SECONDS = 300.0  # The time limit of the checks that import vLLM.
STORAGE_SECONDS = 10.0  # A folder or a remote tier gets this long to answer.
# Data-centre drives for mixed use are commonly rated for this many drive writes a day.
RATED_DRIVE_WRITES = 3
VERDICT_STYLES = {"ok": GOOD, "warning": WARNING, "problem": BAD}


def add_to(commands: Commands) -> None:
    about = "check this machine and suggest settings; exits with 1 on a problem"
    parser = add_command(commands, "doctor", about, _run)
    examples = {
        "Check the machine, and get settings for it.": "ucm doctor",
        "Check settings that you have in mind.": "ucm doctor --cpu-size 64GiB --disk-path /mnt/ucm",
    }
    add_examples(parser, examples)
    add_settings(parser, "cpu_size", cpu_size="a size that suits this machine")
    add_settings(parser, "disk_path", "disk_size", "disk_writes_per_day")
    add_settings(parser, "remote_url", "peer_directory", "peer_address")
    add_settings(parser, "key_file", "server", "config_file")


def _run(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    suggested: dict[str, object] = {}
    findings = [*_package(), *_engine(), *_allocator()]
    if settings.server:
        findings += _server(settings.server, suggested)
    else:
        findings += [*_keys(settings, suggested), *check_peers(settings)]
        # The tiers are checked without these settings, so that their faults are not blamed on them.
        settings = replace(settings, key_file="", peer_directory="", peer_address="")
        findings += [*_memory(settings, suggested), *_disk(settings, suggested), *_remote(settings)]
    transfer_config = {
        "kv_connector": "UCMConnector",
        "kv_role": "kv_both",
        "kv_connector_module_path": "ucm.connector",
        "kv_connector_extra_config": suggested,
    }
    lines: list[Part] = [_table(findings), "", Styled("For one engine on this machine:", TITLE)]
    lines.append(f"  --kv-transfer-config {shlex.quote(json.dumps(transfer_config))}")
    if settings.remote_url:
        lines.append("  with the remote tier in UCM_REMOTE_URL, because vLLM logs its arguments")
    checks = [
        {"topic": topic, "verdict": verdict, "found": found, "fix": fix}
        for topic, verdict, found, fix in findings
    ]
    show(arguments, {"checks": checks, "kv_transfer_config": transfer_config}, lines)
    return PROBLEM if any(check["verdict"] == "problem" for check in checks) else 0


def _table(findings: list[Finding]) -> Table:
    rows: list[list[Cell]] = []
    for topic, verdict, found, fix in findings:
        rows.append([Styled(verdict, VERDICT_STYLES[verdict]), topic, found])
        if fix:
            rows.append(["", "", f"Fix: {fix}"])
    return Table(rows)


def _package() -> Iterator[Finding]:
    """Look for another distribution that installs a package named ucm, over this one's files."""
    names = {each.lower().replace("_", "-") for each in _owners_of_the_package()}
    others = " ".join(sorted(names - {DISTRIBUTION}))
    if others:
        fix = f"pip uninstall {others}; then install UCM again with --force-reinstall"
        yield "package", "problem", f"{others} also installs a package named ucm", fix
    else:
        yield "package", "ok", f"no other ucm than {Path(runtime.__file__).parent}", ""


def _owners_of_the_package() -> Iterator[str]:
    for each in metadata.distributions():
        if re.search(r"^ucm(/|\.py,)", each.read_text("RECORD") or "", re.MULTILINE):
            yield each.name


def _engine() -> Iterator[Finding]:
    """Run the checks that need vLLM in another process, so that a crash cannot end this one."""
    if not find_spec("vllm"):
        yield "vLLM", "problem", "it is not installed", "Install UCM into vLLM's environment"
        if not find_spec("torch"):
            return
    say("Importing vLLM and torch")
    command = host.python_command(doctor.__name__)
    try:
        result = subprocess.run(command, capture_output=True, timeout=ENGINE_CHECK_SECONDS)
    except subprocess.TimeoutExpired:
        yield "vLLM", "problem", "its import hangs", "Try: python -c 'import vllm'"
        return
    for line in result.stdout.decode(errors="replace").splitlines():
        if line.startswith(doctor.MARK):
            yield tuple(json.loads(line.removeprefix(doctor.MARK)))
    if result.returncode:
        found = f"the checks ended with code {result.returncode}"
        yield "vLLM", "problem", found, f"To see why, run: {sys.executable} -m {doctor.__name__}"


def _allocator() -> Iterator[Finding]:
    if "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""):
        fix = "Take it out of PYTORCH_CUDA_ALLOC_CONF, or give vLLM --enable-cumem-allocator"
        yield "allocator", "problem", "vLLM refuses a connector under expandable_segments:True", fix
    else:
        yield "allocator", "ok", "no setting that vLLM refuses", ""


def _server(path: str, suggested: dict[str, object]) -> Iterator[Finding]:
    suggested["server"] = path
    try:
        status = Store(path).ask(messages.Status())
    except StoreError as error:
        yield "server", "problem", str(error), f"Run: ucm serve --server {shlex.quote(path)}"
    else:
        yield "server", "ok", f"{path} answers; `ucm status` shows its tiers", ""
        amounts = wear.wear_by(status)
        if amounts:
            yield _wear(f"it {wear.describe(amounts)}", amounts.get("budget", amounts["rate"]))


def _wear(found: str, most: wear.Wear) -> Finding:
    """Warn if `most`, the highest rate of writes to expect, is more than drives are rated for."""
    if (most.drive_writes_per_day or 0) > RATED_DRIVE_WRITES:
        return "wear", "warning", found, "Set disk_writes_per_day to what the drive is rated for"
    return "wear", "ok", found, ""


def _keys(settings: Settings, suggested: dict[str, object]) -> Iterator[Finding]:
    path = settings.key_file
    if path:
        suggested["key_file"] = path
        try:
            yield "encryption", "ok", f"keys in {path}: {len(read_keys(path))}", ""
        except SettingError as error:
            yield "encryption", "problem", str(error), "Mend the file that key_file names"


def _memory(settings: Settings, suggested: dict[str, object]) -> Iterator[Finding]:
    allowed = host.memory_limit()
    match = re.search(r"MemAvailable: +(\d+) kB", Path("/proc/meminfo").read_text())
    free = min(int(match[1]) << 10, allowed) if match else allowed
    advisable = min(allowed // 4, free // 2)
    size = settings.cpu_size or advisable
    fix = f"Set cpu_size to {_setting(advisable)}, or raise the limit"
    try:
        config.size_tiers(replace(settings, cpu_size=size, disk_size=0, remote_url=""))
    except SettingError as error:
        yield "memory", "problem", str(error), fix
        return
    suggested["cpu_size"] = _setting(size)
    found = f"{format_size(allowed)} allowed, {format_size(free)} free"
    if size <= free:
        yield "memory", "ok", found, ""
    else:
        yield "memory", "warning", found, fix
    yield from _locked_memory(size, settings.remote_url)


def _locked_memory(pool_size: int, remote_url: str) -> Iterator[Finding]:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    found = f"ulimit -l is {'unlimited' if limit < 0 else format_size(limit)}"
    has_rocm = os.path.exists("/dev/kfd")
    if 0 <= limit < pool_size and (has_rocm or "protocol=rdma" in remote_url):
        fix = "ROCm and RDMA count pinned memory against it: ulimit -l unlimited"
        yield "limits", "warning", found, fix
    else:
        yield "limits", "ok", found, ""


def _disk(settings: Settings, suggested: dict[str, object]) -> Iterator[Finding]:
    if settings.disk_size == 0:
        suggested["disk_size"] = 0
        return
    try:
        folders = settings.disk_path or (str(cache_home()),)
        given = replace(settings, disk_path=folders, cpu_size=MIB, pin_size=0, remote_url="")
        tiers = config.size_tiers(given)
        without_o_direct = [
            folder
            for folder in folders
            if not runtime.spawn(partial(_has_o_direct, folder)).result(STORAGE_SECONDS)
        ]
    except (SettingError, OSError, FutureTimeout) as error:
        fix = "Name a folder that this user can write to, with disk_path"
        yield "disk", "problem", str(error) or "it does not answer", fix
        return
    suggested["disk_path"] = folders[0] if len(folders) == 1 else list(folders)
    suggested["disk_size"] = _setting(tiers.disk_size)
    transient = list(filter(host.is_on_overlay, folders))
    if transient:
        fix = "Mount a volume, and name it with disk_path"
        yield "disk", "warning", f"{', '.join(transient)} {config.ON_OVERLAY}", fix
    else:
        yield "disk", "ok", f"{format_size(tiers.disk_size)} in {', '.join(folders)}", ""
    per_day = settings.disk_writes_per_day
    if per_day:
        suggested["disk_writes_per_day"] = _setting(per_day)
        budget = wear.wear_of(per_day, folders)
        yield _wear(f"the budget is {budget}", budget)
    else:
        filled = wear.wear_of(tiers.disk_size, folders)
        yield "wear", "ok", f"no disk_writes_per_day; to fill the tier daily is {filled}", ""
    if without_o_direct:
        fix = "Chunks will fill the page cache; prefer ext4 or XFS on a local drive"
        yield "O_DIRECT", "warning", f"{', '.join(without_o_direct)} has none", fix
    else:
        yield "O_DIRECT", "ok", "works", ""


def _has_o_direct(folder: str) -> bool:
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
            file.write(mmap.mmap(-1, 4096))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return False
    return True


def _remote(settings: Settings) -> Iterator[Finding]:
    url = settings.remote_url
    if not url:
        return

    def round_trip() -> bool:
        tier = backends.find_tier(url).load()(url, STORAGE_SECONDS / 2)
        name = name_of(os.urandom(32))
        tier.write(name, memoryview(b"ucm"))
        same = bytes(tier.read(name) or b"") == b"ucm"
        tier.delete([name])
        return same

    try:
        with backends.failures_as(StoreError, url):
            if not runtime.spawn(round_trip).result(STORAGE_SECONDS):
                raise ValueError("it lost a value")
    except StoreError as error:
        fix = "Check its address and credentials, and that it takes writes"
        yield "remote tier", "problem", str(error), fix
    else:
        yield "remote tier", "ok", f"{backends.public(url)} stores and reads", ""


def _setting(size: int) -> str:
    """A size as the value of a setting. It is rounded down: from 4 GiB on to whole GiB."""
    if size >= 4 << 30 or size % (1 << 30) == 0:
        return f"{size >> 30}GiB"
    return f"{size >> 20}MiB"
