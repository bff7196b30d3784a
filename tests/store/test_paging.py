"""The pool's pages, as Linux reports them."""

import gc
import os
import platform
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from ucm import paging

MIB = 1 << 20
LINUX = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def mapping(address):
    """The sizes of the mapping that starts there, in MiB."""
    text = Path("/proc/self/smaps").read_text()
    if found := re.search(rf"^{address:x}-.*memfd:ucm(?s:.*?)VmFlags", text, re.MULTILINE):
        return {name: int(size) / 1024 for name, size in re.findall(r"(\w+): +(\d+) kB", found[0])}


@pytest.fixture
def fd():
    fd = paging.create_file("ucm-test", 21 * MIB)
    yield fd
    os.close(fd)


def allow(policy, tmp_path, monkeypatch):
    (tmp_path / "enabled").write_text(policy)
    monkeypatch.setattr(paging, "_POLICY", tmp_path / "enabled")


@pytest.mark.parametrize("backwards", [False, True])
def test_populate_asks_for_huge_pages_and_keeps_the_bytes(fd, backwards, tmp_path, monkeypatch):
    def collapse(*arguments, real=paging._collapse):
        granted.append(real(*arguments))
        return granted[-1]

    allow("always [madvise] never", tmp_path, monkeypatch)
    monkeypatch.setattr(paging, "_collapse", collapse)
    ours, theirs, granted = paging.map_shared(fd), paging.map_shared(fd), []
    theirs[5 * MIB : 5 * MIB + 4] = b"kept"
    paging.populate(address := paging.address_of(ours), len(ours), backwards)
    sizes = mapping(address)
    assert granted and address % paging.HUGE_PAGE == 0
    assert sizes["Rss"] == 21 or LINUX < (5, 14)
    if all(granted) and platform.machine() == "x86_64":  # Linux may refuse them.
        assert sizes["ShmemPmdMapped"] == 20
    theirs[-4:] = b"seen"
    assert bytes(ours) == bytes(5 * MIB) + b"kept" + bytes(16 * MIB - 8) + b"seen"


@pytest.mark.parametrize(
    "policy, granted, steps",
    [("[never]", True, 0), ("[always]", False, 5), ("[always]", True, 6)],
    ids=["forbidden", "refused slowly", "granted slowly"],
)
def test_it_stops_asking(fd, policy, granted, steps, tmp_path, monkeypatch):
    allow(policy, tmp_path, monkeypatch)
    asked, memory = [], paging.map_shared(fd)
    monkeypatch.setattr(paging, "_collapse", lambda start, _: asked.append(start) or granted)
    monkeypatch.setattr(paging, "time", SimpleNamespace(monotonic=lambda: len(asked)))
    monkeypatch.setattr(paging, "STEP", MIB)
    paging.populate(address := paging.address_of(memory), len(memory))
    assert len(asked) == steps and (mapping(address)["Rss"] == 21 or LINUX < (5, 14))


def test_a_mapping_lasts_exactly_as_long_as_its_last_view(fd):
    view = paging.map_shared(fd)[:8]
    address = paging.address_of(view)
    gc.collect()
    view[:] = b"writable"
    assert mapping(address) and os.pread(fd, 8, 0) == b"writable"
    del view
    assert not mapping(address)


def test_a_file_that_cannot_be_mapped_is_an_error(tmp_path):
    (tmp_path / "file").write_bytes(b"x")
    with (tmp_path / "file").open("rb") as file, pytest.raises(PermissionError):
        paging.map_shared(file.fileno())
