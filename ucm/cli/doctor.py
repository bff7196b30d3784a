"""`ucm doctor`: whether UCM can work here, and how to mend what is in the way."""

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
from ucm.cli.common import PROBLEM, Commands, add_command, add_settings, settings_from, show
from ucm.connector.diagnostics import doctor
from ucm.connector.diagnostics.doctor import Finding
from ucm.settings import MIB, SettingError, Settings, cache_home, format_size
from ucm.store import StoreError, config, host, messages
from ucm.store.core.remote import backends
from ucm.store.core.remote.tier import name_of
from ucm.store.key_file import read_keys
from ucm.store.running import Store

NAME = "unified-cache-manager"
CHECKUP_SECONDS = 300.0
STORAGE_SECONDS = 10.0
RATED_DRIVE_WRITES = (
    3  # A day. Data-centre drives for mixed use are commonly sold with this rating.
)


def add_to(commands: Commands) -> None:
    about = "check this machine and suggest settings; exits with 1 on a problem"
    parser = add_command(commands, "doctor", about, _run)
    add_settings(parser, "cpu_size", "disk_path", "disk_size", "disk_writes_per_day")
    add_settings(parser, "remote_url", "key_file", "server", "config_file")


def _run(arguments: argparse.Namespace) -> int:
    settings, suggested = settings_from(arguments), dict[str, object]()
    findings = [*_package(), *_engine(), *_allocator()]
    if settings.server:
        findings += _server(settings.server, suggested)
    else:
        findings += _keys(settings, suggested)
        settings = replace(settings, key_file="")  # So that its fault is not blamed on a tier.
        findings += [*_memory(settings, suggested), *_disk(settings, suggested), *_remote(settings)]
    config: dict[str, object] = {"kv_connector": "UCMConnector", "kv_role": "kv_both"}
    config |= {"kv_connector_module_path": "ucm.connector", "kv_connector_extra_config": suggested}
    lines = []
    for topic, verdict, found, fix in findings:
        lines += [f"{verdict:8} {topic:14} {found}", *[f"{'':23} Fix: {fix}"] * bool(fix)]
    lines += ["", "For one engine on this machine:"]
    lines.append(f"  --kv-transfer-config {shlex.quote(json.dumps(config))}")
    if settings.remote_url:
        lines.append("  with the remote tier in UCM_REMOTE_URL, because vLLM logs its arguments")
    checks = [dict(zip(("topic", "verdict", "found", "fix"), f, strict=True)) for f in findings]
    show(arguments, {"checks": checks, "kv_transfer_config": config}, lines)
    return PROBLEM if any(check["verdict"] == "problem" for check in checks) else 0


def _package() -> Iterator[Finding]:
    names = {each.lower().replace("_", "-") for each in _owners_of_the_package()}
    if others := " ".join(sorted(names - {NAME})):
        fix = f"pip uninstall {others}; then install UCM again with --force-reinstall"
        yield "package", "problem", f"{others} also installs a package named ucm", fix
    else:
        yield "package", "ok", f"no other ucm than {Path(runtime.__file__).parent}", ""


def _owners_of_the_package() -> Iterator[str]:
    for each in metadata.distributions():
        if re.search(r"^ucm(/|\.py,)", each.read_text("RECORD") or "", re.MULTILINE):
            yield each.name


def _engine() -> Iterator[Finding]:
    if not find_spec("vllm"):
        yield "vLLM", "problem", "it is not installed", "Install UCM into vLLM's environment"
        if not find_spec("torch"):
            return
    say("Importing vLLM and torch")
    command = host.python_command(doctor.__name__)
    try:
        result = subprocess.run(command, capture_output=True, timeout=CHECKUP_SECONDS)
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
        if amounts := wear.wear_by(status):
            yield _wear(f"it {wear.describe(amounts)}", amounts.get("budget", amounts["rate"]))


def _wear(found: str, most: wear.Wear) -> Finding:
    if (most.drive_writes_per_day or 0) > RATED_DRIVE_WRITES:
        return "wear", "warning", found, "Set disk_writes_per_day to what the drive is rated for"
    return "wear", "ok", found, ""


def _keys(settings: Settings, suggested: dict[str, object]) -> Iterator[Finding]:
    if path := settings.key_file:
        suggested["key_file"] = path
        try:
            yield "encryption", "ok", f"keys in {path}: {len(read_keys(path))}", ""
        except SettingError as error:
            yield "encryption", "problem", str(error), "Mend the file that key_file names"


def _memory(settings: Settings, suggested: dict[str, object]) -> Iterator[Finding]:
    allowed = host.memory_limit()
    match = re.search(r"MemAvailable: +(\d+) kB", Path("/proc/meminfo").read_text())
    free = min(int(match[1]) << 10, allowed) if match else allowed
    size = settings.cpu_size or min(allowed // 4, free // 2)
    fix = f"Set cpu_size to {_setting(min(allowed // 4, free // 2))}, or raise the limit"
    try:
        config.size_tiers(replace(settings, cpu_size=size, disk_size=0, remote_url=""))
    except SettingError as error:
        yield "memory", "problem", str(error), fix
        return
    suggested["cpu_size"] = _setting(size)
    found = f"{format_size(allowed)} allowed, {format_size(free)} free"
    yield ("memory", "ok", found, "") if size <= free else ("memory", "warning", found, fix)
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    found = f"ulimit -l is {'unlimited' if locked < 0 else format_size(locked)}"
    if 0 <= locked < size and (
        os.path.exists("/dev/kfd") or "protocol=rdma" in settings.remote_url
    ):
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
        direct = [runtime.spawn(partial(_has_o_direct, f)).result(STORAGE_SECONDS) for f in folders]
    except (SettingError, OSError, FutureTimeout) as error:
        fix = "Name a folder that this user can write to, with disk_path"
        yield "disk", "problem", str(error) or "it does not answer", fix
        return
    suggested["disk_path"] = folders[0] if len(folders) == 1 else list(folders)
    suggested["disk_size"] = _setting(tiers.disk_size)
    if transient := list(filter(host.is_on_overlay, folders)):
        fix = "Mount a volume, and name it with disk_path"
        yield "disk", "warning", f"{', '.join(transient)} {config.ON_OVERLAY}", fix
    else:
        yield "disk", "ok", f"{format_size(tiers.disk_size)} in {', '.join(folders)}", ""
    if per_day := settings.disk_writes_per_day:
        suggested["disk_writes_per_day"] = _setting(per_day)
        budget = wear.wear_of(per_day, folders)
        yield _wear(f"the budget is {budget}", budget)
    else:
        filled = wear.wear_of(tiers.disk_size, folders)
        yield "wear", "ok", f"no disk_writes_per_day; to fill the tier daily is {filled}", ""
    if without := [folder for folder, has in zip(folders, direct, strict=True) if not has]:
        fix = "Chunks will fill the page cache; prefer ext4 or XFS on a local drive"
        yield "O_DIRECT", "warning", f"{', '.join(without)} has none", fix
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
    if not (url := settings.remote_url):
        return

    def round_trip() -> bool:
        tier, name = (
            backends.find_tier(url).load()(url, STORAGE_SECONDS / 2),
            name_of(os.urandom(32)),
        )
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
    return f"{size >> 30}GiB" if size >> 32 or not size % (1 << 30) else f"{size >> 20}MiB"
