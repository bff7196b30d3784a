"""The pool's pages, as Linux reports them."""

import ctypes
import gc
import os
import platform
import re
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import pytest

from ucm import paging
from ucm.store import buffers

MIB = 1 << 20
LINUX = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
MADV_COLLAPSE = 25

needs_populate = pytest.mark.skipif(LINUX < (5, 14), reason="Linux populates pages from 5.14 on")


def mapping(address):
    """Return the sizes in MiB that Linux reports for the mapping at `address`, or None."""
    text = Path("/proc/self/smaps").read_text()
    found = re.search(rf"^{address:x}-.*memfd:ucm(?s:.*?)VmFlags", text, re.MULTILINE)
    if not found:
        return None
    return {name: int(size) / 1024 for name, size in re.findall(r"(\w+): +(\d+) kB", found[0])}


@pytest.fixture
def fd():
    fd = paging.create_file("ucm-test", 21 * MIB)
    yield fd
    os.close(fd)


def allow(policy, tmp_path, monkeypatch):
    """Make UCM read this as the host's setting for transparent huge pages."""
    (tmp_path / "enabled").write_text(policy)
    monkeypatch.setattr(paging, "_POLICY", tmp_path / "enabled")


def linux_grants_a_huge_page(fd):
    """Ask Linux directly, to tell its refusal from a wrong request of UCM's."""
    memory = paging.map_shared(fd)
    memory[0] = 1  # A huge page needs one small page first.
    start = ctypes.c_void_p(paging.address_of(memory))
    return ctypes.CDLL(None).madvise(start, ctypes.c_size_t(paging.HUGE_PAGE), MADV_COLLAPSE) == 0


@pytest.fixture
def granted(tmp_path, monkeypatch):
    """Allows huge pages. The list then has Linux's answer to each request for them."""
    answers = []
    real_collapse = paging._collapse

    def collapse(start, length):
        answers.append(real_collapse(start, length))
        return answers[-1]

    allow("always [madvise] never", tmp_path, monkeypatch)
    monkeypatch.setattr(paging, "_collapse", collapse)
    return answers


@pytest.mark.parametrize("backwards", [False, True])
def test_populate_asks_for_huge_pages_and_keeps_the_bytes(fd, backwards, granted):
    ours = paging.map_shared(fd)
    theirs = paging.map_shared(fd)
    address = paging.address_of(ours)
    theirs[5 * MIB : 5 * MIB + 4] = b"kept"
    paging.populate(address, len(ours), backwards)
    assert granted and address % paging.HUGE_PAGE == 0
    theirs[-4:] = b"seen"
    assert bytes(ours) == bytes(5 * MIB) + b"kept" + bytes(16 * MIB - 8) + b"seen"


@needs_populate
@pytest.mark.parametrize("backwards", [False, True])
def test_populate_backs_every_page(fd, backwards, granted):
    memory = paging.map_shared(fd)
    address = paging.address_of(memory)
    assert mapping(address)["Rss"] == 0
    paging.populate(address, len(memory), backwards)
    assert mapping(address)["Rss"] == 21


@pytest.mark.skipif(platform.machine() != "x86_64", reason="huge pages may have another size")
@pytest.mark.parametrize("backwards", [False, True])
def test_populate_gets_huge_pages_where_linux_grants_them(fd, backwards, granted):
    memory = paging.map_shared(fd)
    address = paging.address_of(memory)
    paging.populate(address, len(memory), backwards)
    if not all(granted):
        assert any(granted) or not linux_grants_a_huge_page(fd)
        pytest.skip("Linux has refused huge pages")
    assert mapping(address)["ShmemPmdMapped"] == 20


@needs_populate
@pytest.mark.parametrize(
    "policy, is_granted, steps",
    [("[never]", True, 0), ("[always]", False, 5), ("[always]", True, 6)],
    ids=["forbidden", "refused slowly", "granted slowly"],
)
def test_it_stops_asking_for_huge_pages(fd, policy, is_granted, steps, tmp_path, monkeypatch):
    allow(policy, tmp_path, monkeypatch)
    asked = []
    memory = paging.map_shared(fd)
    address = paging.address_of(memory)
    monkeypatch.setattr(paging, "_collapse", lambda start, _: asked.append(start) or is_granted)
    # On this clock, each request for huge pages takes one second.
    monkeypatch.setattr(paging, "time", SimpleNamespace(monotonic=lambda: len(asked)))
    monkeypatch.setattr(paging, "STEP", MIB)
    paging.populate(address, len(memory))
    assert len(asked) == steps and mapping(address)["Rss"] == 21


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


def test_a_buffer_whose_loan_was_abandoned_is_not_lent_again(monkeypatch):
    monkeypatch.setattr(buffers, "_spare", deque())
    with buffers.borrow(4096):
        pass
    assert len(buffers._spare) == 1
    cycle = [buffers.borrow(4096)]
    cycle += [cycle[0].__enter__(), cycle]
    del cycle
    gc.collect()
    assert not buffers._spare
