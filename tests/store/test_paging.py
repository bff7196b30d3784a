"""The pool's pages, as Linux reports them."""

import gc
import os
import platform
import re
from pathlib import Path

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
    os.ftruncate(fd := os.memfd_create("ucm-test"), 21 * MIB)
    yield fd
    os.close(fd)


@pytest.mark.parametrize("policy", ["always [madvise] never", "always madvise [never]"])
def test_populate_makes_huge_pages_if_allowed_and_keeps_the_bytes(
    fd, policy, tmp_path, monkeypatch
):
    grants = LINUX >= (6, 1) and platform.machine() == "x86_64" and paging._allows_huge_pages()
    (tmp_path / "enabled").write_text(policy)
    monkeypatch.setattr(paging, "_POLICY", tmp_path / "enabled")
    ours, theirs = paging.map_shared(fd), paging.map_shared(fd)
    theirs[5 * MIB : 5 * MIB + 4] = b"kept"
    paging.populate(address := paging.address_of(ours), len(ours))
    theirs[-4:] = b"seen"
    assert bytes(ours) == bytes(5 * MIB) + b"kept" + bytes(16 * MIB - 8) + b"seen"
    assert address % paging.HUGE_PAGE == 0 and mapping(address)["Rss"] == 21
    if grants:
        assert bool(mapping(address)["ShmemPmdMapped"]) == ("[never]" not in policy)


def test_where_huge_pages_fail_it_soon_stops_asking(fd, monkeypatch):
    asked = []
    monkeypatch.setattr(paging, "_allows_huge_pages", lambda: True)
    monkeypatch.setattr(paging, "_collapse", lambda start, _: asked.append(start))
    monkeypatch.setattr(paging, "STEP", MIB)
    memory = paging.map_shared(fd)
    paging.populate(address := paging.address_of(memory), len(memory))
    assert len(asked) == paging.MAX_STRIKES and mapping(address)["Rss"] == 21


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
