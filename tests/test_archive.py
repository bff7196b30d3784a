"""`ucm export` and `ucm import`, on real stores and files, and on archives that are not sound."""

import gzip
import json
import os
import random
import subprocess
import tarfile
import time
from pathlib import Path

import msgspec
import pytest

from tests.command_line import COMMAND
from tests.store.clients import chunk_files
from tests.waiting import until
from ucm import cli
from ucm.store import Client, StoreError, chunk, messages
from ucm.store.catalog import request_label, salt_label
from ucm.store.compression import stored
from ucm.store.core.disk.files import ChunkFiles
from ucm.store.features.generations import files as generations
from ucm.store.generation import Generation
from ucm.store.key_file import open_codec
from ucm.store.running import Store, StoreEnded

SIZE = 256 << 10  # Each chunk's file has this size, unless it is compressed.
KEYS = [bytes([number]) * 32 for number in range(8)]
RECORD = Generation(["ab" * 32], "llama", {"vllm": "0.32"}, started=1.0)
MANIFEST = ("ucm-archive.json", b'{"version": 1}')


def encoded(key, codec=chunk.PLAIN, compress=False, created_ns=1, **labels):
    slot = memoryview(bytearray(SIZE))
    length = SIZE - chunk.HEADER_BYTES
    slot[chunk.HEADER_BYTES :] = bytes(random.Random(key).choices(b"ab", k=64)) * (length // 64)
    chunk.write_header(slot, key, length, created_ns, msgspec.msgpack.encode(labels))
    with stored.encode(codec, slot, compress) as data:
        return bytes(data)


def name_of(key):
    return f"v1/{key[:1].hex()}/{key.hex()}.ucm"


def fill(folder, keys, codec=chunk.PLAIN, **options):
    """Write chunks of which the first has been used most recently."""
    for age, key in enumerate(keys):
        path = Path(ChunkFiles([str(folder)], codec=codec).path(key))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(key, codec, **options))
        os.utime(path, (1000 - age, 1000 - age))


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.glob("v1*/*/*.ucm")}


def keys_by_use(folder):
    files = sorted(chunk_files(folder), key=lambda file: -file.stat().st_mtime_ns)
    return [bytes.fromhex(file.stem) for file in files]


def write_key_file(path, number):
    path.write_text(f"{number:064x}")
    path.chmod(0o600)
    return str(path)


def tar(*members):
    """Each member is a name, its bytes, and perhaps further fields of its header."""
    data = b""
    for name, content, *fields in members:
        member = tarfile.TarInfo(name)
        member.size = len(content)
        for field, value in dict(*fields).items():
            setattr(member, field, value)
        data += member.tobuf(tarfile.GNU_FORMAT) + content + bytes(-len(content) % 512)
    return data + bytes(1024)


def trailer(chunks):
    return "end.json", b'{"chunks": %d}' % chunks


@pytest.fixture
def old(tmp_path):
    return tmp_path / "old"


@pytest.fixture
def new(tmp_path):
    return tmp_path / "new é"


@pytest.fixture
def run(tmp_path, old, new, capsys):
    """Runs `export` on the old folder or `import` on the new, and returns the JSON or the error."""

    def run(command, *flags, archive="cache.tar", exits=0):
        folder = old if command == "export" else new
        words = [command, tmp_path / archive, "--json", "--disk-path", folder, *flags]
        code = cli.main(list(map(str, words)))
        printed = capsys.readouterr()
        assert code == exits, printed
        return printed.err if exits == 2 else json.loads(printed.out)

    return run


@pytest.mark.parametrize("archive", ["cache.tar", "cache.tar.gz"])
def test_a_cache_arrives_with_its_bytes_its_order_and_its_records(run, old, new, archive):
    fill(old, KEYS[::-1], generation=RECORD.name)
    generations.exchange([str(old)], RECORD)
    generations.exchange([str(old)], Generation(["cd" * 32], "without chunks", {}))
    assert run("export", archive=archive)["chunks"] == 8
    assert run("import", archive=archive)["imported"] == 8
    assert contents(new) == contents(old) and keys_by_use(new) == KEYS[::-1]
    assert generations.read([str(new)]) == {RECORD.name: RECORD}
    assert run("import", archive=archive)["already_there"] == 8
    assert {file.suffix for file in new.rglob("*") if file.is_file()} == {".ucm", ".json"}
    path = old.with_name(archive)
    with tarfile.open(path) as opened:
        assert name_of(KEYS[0]) in opened.getnames() and not path.stat().st_mode & 0o077


def test_it_goes_through_a_pipe(old, new):
    fill(old, KEYS)
    command = [*COMMAND, "export", "-", "--disk-path", old]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as export:
        command = [*COMMAND, "import", "-", "--disk-path", new]
        assert b"Imported 8 chunks (2 MiB)" in subprocess.check_output(command, stdin=export.stdout)
    assert export.returncode == 0 and contents(new) == contents(old)


def test_both_commands_take_the_filters(run, old, new):
    fill(old, KEYS[:2], salt=salt_label("a"), request_labels=request_label("contract"))
    fill(old, KEYS[2:4], salt=salt_label("a"))
    fill(old, KEYS[4:], salt=salt_label("b"))
    assert not run("export", "--salt", "c", exits=1)["matched"]
    assert run("export", "--salt", "a")["chunks"] == 4
    assert not run("import", "--salt", "b", exits=1)["matched"]
    assert run("import", "--label", "contract")["filtered_out"] == 2
    assert keys_by_use(new) == KEYS[:2]
    assert cli.main(["clear", "--yes", "--label", "contract", "--disk-path", str(new)]) == 0
    assert not contents(new)


def test_an_export_replaces_a_file_only_when_told_to_and_only_once_complete(run, old, monkeypatch):
    fill(old, KEYS)
    path = old.with_name("cache.tar")
    path.write_text("mine")
    assert "--force" in run("export", exits=2)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: os.close(-1))
        run("export", "--force", exits=2)
    assert path.read_text() == "mine" and set(old.parent.iterdir()) == {old, path}
    assert run("export", "--force")["chunks"] == 8


def test_an_export_leaves_out_what_is_damaged_or_was_found_wrong(run, old, new):
    fill(old, KEYS[:4])
    (old / name_of(KEYS[0])).write_bytes(encoded(KEYS[0])[:-1] + b"?")
    (old / name_of(KEYS[1])).write_bytes(b"")
    (old / "condemned").mkdir()
    (old / f"condemned/{KEYS[2].hex()}.5").touch()
    result = run("export", exits=1)
    assert (len(result["damaged"]), result["invalidated"]) == (2, 1)
    run("import")
    assert keys_by_use(new) == [KEYS[3]]


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_compressed_chunks_are_moved_listed_verified_and_cleared(
    run, old, new, tmp_path, is_encrypted, capsys
):
    key_file = write_key_file(tmp_path / "keys", 1) if is_encrypted else ""
    keys = ["--key-file", key_file] if is_encrypted else []
    fill(old, KEYS, open_codec(key_file), compress=True)
    size = sum(map(len, contents(old).values()))
    assert run("export")["bytes"] == run("import", *keys)["bytes"] == size < 8 * SIZE
    assert contents(new) == contents(old)
    for words in (["ls"], ["verify", *keys], ["clear", "--yes"]):
        assert cli.main([*words, "--json", "--disk-path", str(new)]) == 0
        assert f'"chunks": 8, "bytes": {size}' in capsys.readouterr().out
    assert not contents(new)


def test_chunks_come_in_only_under_the_encryption_of_their_new_place(run, old, new, tmp_path):
    ours = write_key_file(tmp_path / "ours", 1)
    fill(old, KEYS[:1])
    fill(old, KEYS[1:4], open_codec(ours))
    fill(old, KEYS[4:], open_codec(write_key_file(tmp_path / "theirs", 2)))
    forged = next(old.glob(f"v1-encrypted/*/{KEYS[1].hex()}.ucm"))
    data = memoryview(bytearray(forged.read_bytes()))
    data[-1] ^= 1
    chunk.seal(data)
    forged.write_bytes(data)
    run("export")
    result = run("import", "--key-file", ours, exits=1)
    fates = [result[name] for name in ("unencrypted", "damaged", "imported", "without_key")]
    assert fates == [1, 1, 2, 4] and {path.parts[0] for path in contents(new)} == {"v1-encrypted"}
    assert run("import", exits=1)["without_key"] == 7


def test_an_import_keeps_to_the_quota_and_evicts_only_when_told_to(run, old, new):
    fill(old, KEYS[:5])
    fill(new, KEYS[5:7])
    run("export")
    assert run("import", "--disk-size", "1MiB", exits=1)["no_room"] == 3
    assert keys_by_use(new) == KEYS[:2] + KEYS[5:7]
    result = run("import", "--disk-size", "1MiB", "--evict", exits=1)
    assert (result["evicted"], result["no_room"]) == (2, 1) and keys_by_use(new) == KEYS[:4]


@pytest.mark.slow
@pytest.mark.parametrize("is_full", [False, True])
def test_a_live_store_serves_what_is_imported_and_keeps_its_quota(run, old, new, is_full):
    def value(name):
        return random.Random(name).randbytes(SIZE - chunk.HEADER_BYTES)

    def put(store, names):
        assert all(store.put(name, value(name)) and store.flush() for name in names)

    with Client(cpu_size="8MiB", disk_path=old) as source:
        put(source, "abc")
        run("export")
    with Client(cpu_size="8MiB", disk_path=new, disk_size="1MiB") as store:
        put(store, "wxyz" if is_full else "w")
        assert "does not encrypt" in run(
            "import", "--key-file", write_key_file(old / "keys", 1), exits=2
        )
        result = run("import", "--evict", "--disk-size", "1TB")
        assert (result["imported"], result["quota"]) == (3, 1 << 20)
        assert store.find("abc") == ["disk"] * 3
        assert all(store.get(name) == value(name) for name in "abc")
        # The store's scan has ended once it no longer takes the folder for shared.
        until(lambda: not store._connection.wait(store._connection.find([]), 10).probes)
        assert store.stats()["disk_used"] == 1 << 20
        put(store, "mn")
        assert len(chunk_files(new)) == 4 and not store.stats().get("read_errors")


def test_a_damaged_chunk_is_left_out_and_a_second_copy_changes_nothing(run, new):
    tomorrow = time.time_ns() + 2 * 86400 * 10**9
    members = [
        (name_of(KEYS[0]), encoded(KEYS[0])),
        (name_of(KEYS[0]), encoded(KEYS[0], model="another")),
        (name_of(KEYS[1]), encoded(KEYS[1])[:-1] + b"?"),
        (name_of(KEYS[2]), encoded(KEYS[3])),
        (name_of(KEYS[4]), encoded(KEYS[4])[:8192]),
        (name_of(KEYS[5]), encoded(KEYS[5], created_ns=tomorrow)),
    ]
    new.with_name("cache.tar").write_bytes(tar(MANIFEST, *members, trailer(6)))
    result = run("import", exits=1)
    assert (result["already_there"], len(result["damage"])) == (1, 4)
    assert list(contents(new).values()) == [encoded(KEYS[0])]


GOOD = (name_of(KEYS[0]), encoded(KEYS[0]))
OTHER = name_of(KEYS[1])
WHOLE = tar(MANIFEST, GOOD, (OTHER, encoded(KEYS[1])), trailer(2))
UNSOUND = {
    "a parent folder": (("../outside", GOOD[1]), "not one of UCM's names"),
    "a path that climbs": ((f"v1/../{OTHER[6:]}", GOOD[1]), "not one of UCM's names"),
    "another shard": ((OTHER.replace("/01/", "/02/"), GOOD[1]), "not one of UCM's names"),
    "a store's own file": (("v1/policy", GOOD[1]), "not one of UCM's names"),
    "an escape": (("\x1b[2J", GOOD[1]), "\\x1b[2J"),
    "a symlink": ((OTHER, b"", {"type": tarfile.SYMTYPE, "linkname": ".."}), "not a plain file"),
    "a hard link": ((OTHER, b"", {"type": tarfile.LNKTYPE, "linkname": "a"}), "not a plain file"),
    "a sparse file": ((OTHER, b"", {"type": tarfile.GNUTYPE_SPARSE}), "not a plain file"),
    "a huge header": (("x", b"", {"type": tarfile.XHDTYPE, "size": 1 << 40}), "not a plain file"),
    "a huge chunk": ((OTHER, b"", {"size": 1 << 40}), "larger than 4 GiB"),
    "a negative size": ((OTHER, b"", {"size": -512}), "smaller than a header"),
    "a size that lies": ((OTHER, b"", {"size": 3 << 30}), "cut short"),
    "a lost chunk": (trailer(2), "was written with 2"),
}


@pytest.mark.parametrize("kind", UNSOUND)
def test_an_import_stops_at_a_member_that_no_export_writes(run, new, tmp_path, kind):
    member, cause = UNSOUND[kind]
    (tmp_path / "cache.tar").write_bytes(tar(MANIFEST, GOOD, member, trailer(2)))
    error = run("import", exits=2)
    assert cause in error and "cache.tar" in error and "before that: 1 chunk" in error
    files = {file for file in tmp_path.rglob("*") if not file.is_dir()}
    assert files == {tmp_path / "cache.tar", new / GOOD[0]}


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"", "no archive from `ucm export`"),
        (b"text" * 1000, "no archive from `ucm export`"),
        (tar(GOOD), "does not begin with"),
        (tar((MANIFEST[0], b'{"version": 2}')), "another release"),
        (tar((MANIFEST[0], b"", {"size": 1 << 32})), "larger than 1 MiB"),
        (tar(MANIFEST, ("generations/abababab.json", b"[" * 100_000)), "cannot be read"),
        (tar(MANIFEST, ("generations/../x", msgspec.json.encode(RECORD))), "not the one record"),
        (WHOLE[: SIZE + 9000], "cut short"),
        (WHOLE[:-2048], "cut short"),
        (gzip.compress(WHOLE)[:-4], "cut short"),
        (WHOLE + WHOLE, "more follows its end"),
    ],
    ids=range(11),
)
def test_a_file_that_is_no_whole_archive_is_refused(run, new, data, cause):
    new.with_name("cache.tar").write_bytes(data)
    assert cause in run("import", exits=2)
    assert set(contents(new).values()) <= {GOOD[1], encoded(KEYS[1])}


def test_no_damage_to_an_archive_brings_in_a_wrong_chunk(new, capsys):
    choose = random.Random(0)
    path = new.with_name("cache.tar")
    headers = [
        *range(2048),
        *range(SIZE + 1024, SIZE + 2560),
        *range(len(WHOLE) - 2048, len(WHOLE)),
    ]
    for number in range(25):
        data = bytearray(WHOLE)
        data[choose.choice(headers)] ^= 1 << choose.randrange(8)
        path.write_bytes(data)
        cli.main(["import", str(path), "--disk-path", str(new / str(number)), "--disk-size", "1GB"])
        assert set(contents(new / str(number)).values()) <= {GOOD[1], encoded(KEYS[1])}


@pytest.mark.parametrize(
    "error, warning", [(StoreError, "is still writing"), (StoreEnded, "has just ended")]
)
def test_an_export_says_that_a_store_has_not_finished_its_writes(
    run, old, monkeypatch, error, warning
):
    ask = Store.ask

    def never_flushes(store, message, *others):
        if isinstance(message, messages.Flush):
            raise error("no reply in time")
        return ask(store, message, *others)

    with Client(cpu_size="8MiB", disk_path=old) as source:
        assert source.put("a", b"value") and source.flush()
        monkeypatch.setattr(Store, "ask", never_flushes)
        result = run("export", exits=1)
    assert result["chunks"] == 1 and warning in result["warnings"][0]


def test_an_import_does_not_guess_the_folder_of_a_store_that_is_silent(
    run, old, tmp_path, monkeypatch, capsys
):
    fill(old, [bytes(32)])
    run("export")
    silent = {Store("frozen"): StoreError("no reply in time")}
    monkeypatch.setattr("ucm.cli.archive.importing.statuses", lambda name: silent)
    assert cli.main(["import", str(tmp_path / "cache.tar")]) == 2
    assert "frozen does not answer" in capsys.readouterr().err
