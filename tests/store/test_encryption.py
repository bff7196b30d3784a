"""Encryption at rest: the format, the key file, and real stores on real files."""

import hmac
import json
import os
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tests.store.clients import value
from tests.store.key_files import NEW, OLD, write_keys
from tests.store.samples import CREATED_NS, DESCRIPTION, KEY, PAYLOAD, sample
from ucm import cli
from ucm.connector.keys.memos import shared_folder
from ucm.settings import SettingError, read_settings
from ucm.store import Client, chunk
from ucm.store.catalog import salt_label
from ucm.store.core.disk.files import PART_BYTES, ChunkFiles
from ucm.store.encryption import Encrypted
from ucm.store.key_file import read_keys

GOLDEN = Path(__file__).parents[1] / "golden"


def encrypted_files(folder):
    return sorted(folder.glob("v1-encrypted/*/*.ucm"))


def golden():
    return memoryview(bytearray((GOLDEN / "chunk-v1-encrypted.ucm").read_bytes()))


def test_the_format_is_written_and_read_as_the_golden_file(tmp_path, monkeypatch):
    data = golden()
    codec = Encrypted([OLD])
    monkeypatch.setattr(os, "urandom", lambda size: bytes(range(size)))
    ChunkFiles([str(tmp_path)], codec=codec).write(KEY, sample())
    assert (tmp_path / f"v1-encrypted/00/{KEY.hex()}.ucm").read_bytes() == data
    slot = memoryview(bytearray(len(data)))
    assert codec.decode(data, slot, KEY) == (KEY, len(PAYLOAD), CREATED_NS, DESCRIPTION)
    assert slot[4096:] == PAYLOAD.ljust(4096, b"\0")


def test_the_golden_file_is_as_the_docs_describe_it():
    data = bytes(golden())
    name, nonce, tag = struct.unpack("16s32s16s", data[4032:4096])
    assert data[:8] == b"UCMCRYPT" and name == hmac.digest(OLD, b"ucm key id", "sha256")[:16]
    assert data[24:4032] == (GOLDEN / "chunk-v1.ucm").read_bytes()[24:4032]
    cipher = AESGCM(hmac.digest(OLD, b"ucm chunk " + nonce, "sha256"))
    assert cipher.decrypt(nonce[:12], data[4096:] + tag, data[24:4080]).startswith(PAYLOAD)


def test_no_changed_byte_passes_even_with_its_checksum_mended():
    codec = Encrypted([OLD])
    original = bytes(golden())
    slot = memoryview(bytearray(len(original)))
    for at in (*range(8), *range(24, 4200), len(original) - 1):
        data = memoryview(bytearray(original))
        data[at] ^= 1 << at % 8
        with pytest.raises(chunk.Damaged):
            codec.decode(data, slot, KEY)
        chunk.seal(data)
        with pytest.raises(chunk.UnknownKey if 4032 <= at < 4048 else chunk.Damaged):
            codec.decode(data, slot, bytes(data[40:72]))  # As if the file were renamed to fit.


def test_neither_format_passes_for_the_other():
    plain = memoryview(bytearray((GOLDEN / "chunk-v1.ucm").read_bytes()))
    with pytest.raises(chunk.Damaged, match="not encrypted"):
        Encrypted([OLD]).decode(plain, sample(), KEY)
    with pytest.raises(chunk.Damaged, match="is encrypted"):
        chunk.PLAIN.decode(golden(), sample(), KEY)


def test_no_two_writes_share_a_nonce_and_the_slot_stays_as_it_was():
    slot = sample()
    seen = set()
    before = bytes(slot)
    for codec in [Encrypted([OLD]), Encrypted([OLD])] * 50:  # The two codecs stand for two hosts.
        with codec.encode(slot) as data:
            seen |= {bytes(data[4048:4080]), bytes(data[4096:])}
    assert len(seen) == 200 and slot == before


def test_a_description_is_never_cut_to_make_room():
    slot = sample()
    description = msgspec.msgpack.encode({"model": "x" * 3990})
    chunk.write_header(slot, KEY, len(PAYLOAD), 0, description)
    with pytest.raises(ValueError, match="no room"), Encrypted([OLD]).encode(slot):
        pass


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_key_file_is_read_as_people_save_it(tmp_path, encoding):
    text = f"# Neu, März\r\n {NEW.hex().upper()}\t\r\n\r\n{OLD.hex()} # until May"
    write_keys(tmp_path / "keys").write_bytes(text.encode(encoding))
    assert read_keys(str(tmp_path / "keys")) == [NEW, OLD]


@pytest.mark.parametrize(
    "content, mode, cause",
    [
        (b"# Nothing\n", 0o600, "holds no key"),
        (OLD.hex()[:-1].encode(), 0o600, "line 1 has 63 hex digits"),
        (f"{NEW.hex()}\n{OLD.hex()}g".encode(), 0o600, "line 2 is not all hex"),
        (NEW, 0o600, "not text"),
        (f"{OLD.hex()}\n".encode() * 65, 0o600, "more than 64 keys"),
        (OLD.hex().encode() + b"\n" * 70_000, 0o600, "larger than 64 KiB"),
        (OLD.hex().encode(), 0o644, "other users can read or change it, with mode 0644"),
        (OLD.hex().encode(), 0o602, "other users"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_key_file_stops_start_up_and_is_not_repeated(tmp_path, content, mode, cause):
    path = tmp_path / "keys"
    path.write_bytes(content)
    path.chmod(mode)
    with pytest.raises(SettingError, match=f"key_file: .*{cause}") as caught:
        Client(key_file=path, disk_size=0)
    assert OLD.hex()[:16] not in str(caught.value) and not caught.value.__context__


def test_what_is_no_key_file_is_refused(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("absent", "No such file"), ("pipe", "not a file"), (".", "not a file")]:
        with pytest.raises(SettingError, match=cause):
            read_keys(str(tmp_path / name))
    for keys in (OLD.hex(), f"{NEW.hex()}\n{OLD.hex()} # old", [OLD.hex()]):
        with pytest.raises(SettingError, match="and not a key") as caught:
            read_settings({"key_file": keys})
        assert OLD.hex() not in str(caught.value)
    path = write_keys(tmp_path / "keys", OLD)
    with pytest.raises(SettingError, match="give it to `ucm serve`"):
        Client(key_file=path, server=tmp_path / "s" if len(str(tmp_path)) < 90 else "s")
    path.chmod(0o440)
    assert read_keys(str(path)) == [OLD]
    monkeypatch.setattr(os, "getegid", lambda: path.stat().st_gid + 1)
    monkeypatch.setattr(os, "getgroups", list)
    with pytest.raises(SettingError, match="mode 0440"):
        read_keys(str(path))


def test_a_secret_is_read_as_kubernetes_mounts_it(tmp_path):
    dated = tmp_path / "..2026_01_01_00_00_00.123"
    dated.mkdir()
    write_keys(dated / "keys", OLD).chmod(0o644)
    (tmp_path / "..data").symlink_to(dated.name)
    (tmp_path / "keys").symlink_to("..data/keys")
    assert read_keys(str(tmp_path / "keys")) == [OLD]


@pytest.fixture
def start(tmp_path, capfd):
    """Starts a `Client` with these keys. It also checks that no key is logged."""

    def start(*keys):
        key_file = write_keys(tmp_path / "keys", *keys) if keys else None
        return Client(cpu_size="32MiB", disk_path=start.folder, key_file=key_file)

    start.folder = tmp_path / "kv"
    yield start
    log = capfd.readouterr().err
    assert not any(form in log for key in (OLD, NEW) for form in (key.hex(), repr(key)))


def test_keys_are_rotated_and_an_unknown_one_is_no_damage(start):
    values = {"empty": b"", "odd": value(1, 4097), "parts": value(2, 3 * PART_BYTES // 2 + 5)}
    with start(OLD) as store:
        assert all(store.put(name, data) for name, data in values.items())
    stored = {file: file.read_bytes() for file in encrypted_files(start.folder)}
    assert len(stored) == 3 and not any(values["odd"][:16] in data for data in stored.values())
    with start(NEW) as store:
        assert [store.get(name) for name in values] == [None] * 3
        assert store.stats()["unknown_keys"] == 3 and "damaged_chunks" not in store.stats()
    assert {file: file.read_bytes() for file in encrypted_files(start.folder)} == stored
    with start(NEW, OLD) as store:
        assert store.find(list(values)) == ["disk"] * 3
        assert {name: store.get(name) for name in values} == values
        assert store.put("later", b"under the first key")
    with start(NEW) as store:
        assert store.get("later") == b"under the first key"


def test_stores_with_and_without_a_key_take_nothing_from_each_other(start, caplog):
    with start() as store:
        assert store.put("plain", value(1))
    (plain,) = start.folder.glob("v1/*/*.ucm")
    with start(OLD) as store:
        assert store.get("plain") is None and store.put("secret", value(2))
    assert "the unencrypted chunks in" in caplog.text
    planted = start.folder / "v1-encrypted" / plain.parent.name / plain.name
    planted.parent.mkdir(exist_ok=True)
    planted.write_bytes(plain.read_bytes())
    with start(OLD) as store:
        assert store.get("plain") is None and store.stats()["damaged_chunks"] == 1
    with start() as store:
        assert store.find(["plain", "secret"]) == ["disk", None] and store.get("plain") == value(1)


def test_the_commands_work_with_the_key_and_without(tmp_path, capsys):
    def ucm(*arguments, exits=0):
        assert cli.main([*arguments, "--json", "--disk-path", str(tmp_path)]) == exits
        return json.loads(capsys.readouterr().out)

    paths = {}
    for salt, secret in [("sound", OLD), ("forged", OLD), ("flipped", OLD), ("foreign", NEW)]:
        key = salt.encode().ljust(32)
        slot = sample()
        labels = msgspec.msgpack.encode({"model": "m", "salt": salt_label(salt)})
        chunk.write_header(slot, key, len(PAYLOAD), CREATED_NS, labels)
        files = ChunkFiles([str(tmp_path)], codec=Encrypted([secret]))
        files.write(key, slot)
        paths[salt] = Path(files.path(key))
    for salt in ("forged", "flipped"):
        data = memoryview(bytearray(paths[salt].read_bytes()))
        data[5000] ^= 1
        if salt == "forged":
            chunk.seal(data)
        paths[salt].write_bytes(data)
    assert [(row["model"], row["chunks"]) for row in ucm("ls")] == [("m", 4)]
    blind = ucm("verify", exits=1)
    assert [each["path"] for each in blind["damaged"]] == [str(paths["flipped"])]
    assert blind["without_key"] == 3
    keyed = ucm("verify", "--repair", "--key-file", str(write_keys(tmp_path / "keys", OLD)))
    assert len(keyed["damaged"]) == 2 and keyed["without_key"] == 1
    assert set(encrypted_files(tmp_path)) == {paths["sound"], paths["foreign"]}
    assert ucm("clear", "--salt", "foreign", "--yes")["disk"]["chunks"] == 1
    assert encrypted_files(tmp_path) == [paths["sound"]]


def test_with_a_key_no_digest_of_weights_is_taken_from_the_disk():
    plain = read_settings({"disk_path": "/kv"}, {})
    assert shared_folder(plain) and not shared_folder(replace(plain, key_file="/keys"))


def test_without_a_key_the_library_is_not_even_imported():
    code = "import sys, ucm.cli, ucm.store.server.loop; sys.exit('cryptography' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
