"""Version 2 of the chunk format, without a store."""

import platform
import random
import subprocess
from hashlib import shake_128
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.store.fuzz import ENCRYPTED, decoded, encoded, fuzz, slot_with
from tests.store.samples import CREATED_NS, DESCRIPTION, KEY
from ucm.bench.limits import kv_like
from ucm.store import chunk
from ucm.store.compression import _planes, pieces, planes, stored
from ucm.store.compression.pieces import PIECE_BYTES
from ucm.store.encryption import Encrypted

GOLDEN = Path(__file__).parents[1] / "golden"
# It has two pieces. Among their planes are frames, one of zeros, and some that are as they were.
GOLDEN_PAYLOAD = bytearray(range(256)) * (PIECE_BYTES // 256) + shake_128().digest(20_480)
GOLDEN_PAYLOAD[PIECE_BYTES + 1 :: 2] = b"\x3e\x3f\xbf\x3d" * 2560
CODECS = pytest.mark.parametrize("codec", [chunk.PLAIN, ENCRYPTED], ids=["plain", "encrypted"])


@pytest.fixture(params=["native", "python"])
def _either_loops(request, monkeypatch):
    loops = _planes if request.param == "native" else planes
    monkeypatch.setattr(pieces, "split", loops.split)
    monkeypatch.setattr(pieces, "merge", loops.merge)


@pytest.mark.usefixtures("_either_loops")
@pytest.mark.parametrize(
    "name, codec, payload",
    [
        ("chunk-v2.ucm", chunk.PLAIN, GOLDEN_PAYLOAD),
        ("chunk-v2-encrypted.ucm", ENCRYPTED, GOLDEN_PAYLOAD[-60_001:]),
    ],
    ids=["plain", "encrypted"],
)
def test_the_golden_files_of_format_2_are_read(name, codec, payload):
    data = memoryview((GOLDEN / name).read_bytes())
    header = (KEY, len(payload), CREATED_NS, DESCRIPTION)
    assert chunk.is_compressed(data) and chunk.verify(data, KEY, codec.magic) == header
    assert stored.check(codec, data, KEY) == header and decoded(data, codec) == payload


def test_the_installation_uses_the_native_loops_and_pythons_give_the_same_planes():
    assert pieces.merge is _planes.merge and pieces.split is _planes.split
    every_value = b"".join(number.to_bytes(2, "little") for number in range(1 << 16))
    for values in (every_value, *(random.Random(n).randbytes(n) for n in (16, 4096, 70_000))):
        results = []
        for loops in (planes, _planes):
            parts = [memoryview(bytearray(b"?" * size)) for size in planes.sizes_for(len(values))]
            merged = memoryview(bytearray(len(values)))
            loops.split(memoryview(values), *parts)
            loops.merge(merged, *parts)
            assert merged == values
            results.append(parts)
        assert results[0] == results[1]


# This splits the 4096 bytes of its input, and writes the planes and then their merged values.
PROGRAM = """
#include <cstdio>
#include "planes.h"
int main() {
  static uint8_t values[4096], output[4352 + 4096];
  if (std::fread(values, 1, 4096, stdin) != 4096) return 1;
  ucm::store::split(values, {2048, output, output + 2048, output + 3072, output + 4096});
  ucm::store::merge({2048, output, output + 2048, output + 3072, output + 4096}, output + 4352);
  std::fwrite(output, 1, sizeof(output), stdout);
}
"""


@pytest.mark.cross
def test_the_native_loops_give_the_same_planes_on_arm(tmp_path):
    cross = platform.machine() != "aarch64"
    csrc = Path(__file__).parents[2] / "csrc"
    (tmp_path / "main.cpp").write_text(PROGRAM)
    sources = [tmp_path / "main.cpp", csrc / "store/planes.cpp", csrc / "copy.cpp"]
    flags = ["-std=c++17", "-O3", "-Wall", "-Werror", "-static", f"-I{csrc}/store"]
    compiler = "aarch64-linux-gnu-g++" if cross else "g++"
    subprocess.run([compiler, *flags, *sources, "-o", tmp_path / "main"], check=True)
    values = random.Random(0).randbytes(4096)
    parts = [memoryview(bytearray(size)) for size in planes.sizes_for(4096)]
    planes.split(memoryview(values), *parts)
    command = ["qemu-aarch64"] * cross + [tmp_path / "main"]
    assert subprocess.check_output(command, input=values) == b"".join([*parts, values])


@pytest.mark.parametrize("wrong", range(5))
@pytest.mark.parametrize("loop", [_planes.split, _planes.merge])
def test_the_native_loops_refuse_buffers_that_do_not_fit(loop, wrong):
    sizes = [4096, *planes.sizes_for(4096)]
    sizes[wrong] -= 1
    with pytest.raises(ValueError, match="do not fit"):
        loop(*(memoryview(bytearray(size)) for size in sizes))


@CODECS
@pytest.mark.parametrize("length", [40_001, PIECE_BYTES, PIECE_BYTES + 1, 3 * PIECE_BYTES - 4097])
def test_every_byte_comes_back(codec, length):
    noise = random.Random(0).randbytes(length // 2)
    for payload in (kv_like(length, 1), bytes(length), noise.ljust(length, b"\xff")):
        data = encoded(payload, codec)
        assert chunk.is_compressed(data) and decoded(data, codec) == payload


def test_values_like_kv_take_at_most_seven_tenths_of_their_bytes():
    assert len(encoded(kv_like(6 << 20, 1))) <= 0.7 * (6 << 20)


@CODECS
@pytest.mark.parametrize(
    "payload", [b"", bytes(4096), random.Random(0).randbytes(700_000)], ids=len
)
def test_what_does_not_shrink_is_stored_in_format_1(codec, payload):
    data = memoryview(bytearray(encoded(payload, codec)))
    assert len(data) == chunk.slot_size(len(payload)) and decoded(data, codec) == payload
    assert codec.decode(data, memoryview(bytearray(len(data))), KEY).length == len(payload)


@CODECS
def test_a_slot_that_was_compressed_can_be_stored_uncompressed(codec):
    """A chunk that has come from one tier is passed on to another."""
    payload = kv_like(50_000, 1)
    slot = slot_with(bytes(len(payload)))
    stored.decode(codec, memoryview(encoded(payload, codec)), slot, KEY)
    with codec.encode(slot) as data:
        assert not chunk.is_compressed(data) and decoded(data, codec) == payload


def test_no_bytes_of_an_earlier_chunk_are_left_in_the_padding():
    alone = encoded(bytes(400_000))
    encoded(random.Random(0).randbytes(400_000))
    assert encoded(bytes(400_000)) == alone and not any(alone[chunk.HEADER_BYTES + 16 + 40_000 :])


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(st.integers(13, 38), st.integers(-9000, 9000), st.floats(1, 5))
def test_a_stored_size_tells_the_slots_size(power, beside, ratio):
    """Sizes near a power of two are the hard ones."""
    used = max((1 << power) + beside, chunk.HEADER_BYTES + 16)
    slot_bytes = chunk.slot_size(int(used * ratio))
    size = chunk.compressed_size(used, slot_bytes)
    assert used <= chunk.body_end(size) and size <= max(used + 4096, slot_bytes / 4) * 1.012
    assert size >= slot_bytes or chunk.expanded_size(size) == slot_bytes


@settings(max_examples=500, derandomize=True, database=None, deadline=None)
@given(st.integers(0, 1 << 40))
def test_no_size_asks_for_more_than_four_times_its_bytes(size):
    assert size <= chunk.expanded_size(size) <= 4 * size


@CODECS
def test_any_flipped_byte_is_damage(codec):
    data = bytearray(encoded(kv_like(40_000, 1), codec))
    for at in [*range(100), *range(100, chunk.body_end(len(data)), 37)]:
        data[at] ^= 1 << at % 8
        with pytest.raises(chunk.Damaged):
            chunk.verify(memoryview(data), KEY, codec.magic)
        if codec is chunk.PLAIN or at not in range(8, 24):  # The tag makes the checksum needless.
            with pytest.raises(chunk.Damaged):
                decoded(data, codec)
        data[at] ^= 1 << at % 8


def test_a_forged_checksum_does_not_get_an_encrypted_chunk_past_its_tag():
    data = memoryview(bytearray(encoded(kv_like(40_000, 1), ENCRYPTED)))
    with pytest.raises(chunk.UnknownKey):
        decoded(data, Encrypted([b"1" * 32]))
    data[chunk.HEADER_BYTES + 100] ^= 1  # This lies in a plane that is stored as it is.
    chunk.seal(data)
    with pytest.raises(chunk.Damaged, match="forged"):
        decoded(data, ENCRYPTED)


@CODECS
def test_a_compressed_chunk_is_not_decoded_in_place(codec):
    data = memoryview(bytearray(encoded(kv_like(40_000, 1), codec)))
    with pytest.raises(chunk.Damaged, match="it is compressed"):
        codec.decode(data, data, KEY)


def test_a_librarys_buffer_that_changes_after_the_check_does_not_reach_the_slot(monkeypatch):
    def overwrite_and_merge(*buffers, merge=pieces.merge):
        data[chunk.HEADER_BYTES + 100] ^= 1
        merge(*buffers)

    payload = kv_like(40_960, 1)
    data = memoryview(bytearray(encoded(payload)))
    slot = slot_with(bytes(len(payload)))
    monkeypatch.setattr(pieces, "merge", overwrite_and_merge)
    stored.decode_copy(chunk.PLAIN, data, slot, KEY)
    assert slot[chunk.HEADER_BYTES :] == payload


def test_an_encrypted_chunk_is_copied_from_a_librarys_buffer_before_it_is_decrypted(monkeypatch):
    def decode(data, *others, real=ENCRYPTED.decode):
        assert data.obj is not theirs.obj
        return real(data, *others)

    payload = random.Random(0).randbytes(700_416)
    theirs = memoryview(bytearray(encoded(payload, ENCRYPTED)))
    slot = slot_with(bytes(len(payload)))
    monkeypatch.setattr(ENCRYPTED, "decode", decode)
    stored.decode_copy(ENCRYPTED, theirs, slot, KEY)
    assert slot[chunk.HEADER_BYTES :] == payload


def test_a_forged_chunk_is_damage_or_stays_within_its_slot():
    """tests/interop/test_sanitized.py runs many more cases, under AddressSanitizer."""
    assert fuzz(1500).keys() >= {
        "decoded",
        "it is cut short",
        "a compressed plane is too large",
        "a compressed plane cannot be read",
        "its size differs from its header's",
    }
