"""One suite for every remote tier, against its real server."""

import secrets
import select
import signal
import socket
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fleet import proxies, servers
from tests.fleet.servers import PASSWORD
from tests.store.clients import value
from tests.store.key_files import NEW, OLD, write_keys
from tests.waiting import until
from ucm import cli
from ucm.bench import store as bench
from ucm.bench.limits import kv_like
from ucm.store import Client, chunk
from ucm.store.core.remote import backends
from ucm.store.core.remote.tier import name_of

KINDS = [
    servers.Valkey,
    servers.ValkeyWithTls,
    pytest.param(servers.ValkeyCluster, marks=pytest.mark.slow),  # These take seconds to start.
    pytest.param(servers.SeaweedFS, marks=pytest.mark.slow),
    pytest.param(servers.Mooncake, marks=pytest.mark.slow),
]


@pytest.fixture(scope="module", params=KINDS)
def server(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def valkey(tmp_path):
    with servers.Valkey(tmp_path) as server:
        yield server


@pytest.fixture
def host(capfd):
    """Starts the store of one more host. It also checks that no password is logged."""
    namespace = secrets.token_hex()

    def start(url, **settings):
        defaults = {"cpu_size": "64MiB", "disk_size": 0, "namespace": namespace}
        return Client(remote_url=url, **defaults | settings)

    start.log = ""
    yield start
    assert PASSWORD not in start.log + capfd.readouterr().err


def test_what_one_host_stores_another_reads(server, host):
    values = {"empty": b"", "odd": value(1, 4097), "large": value(2, 20 << 20)}
    values |= {str(n): value(n, 1000) for n in range(70)}
    with host(server.url) as one, host(server.url) as other:
        assert other.find(list(values)) == [None] * len(values)
        assert all(one.put(key, data) for key, data in values.items()) and one.flush()
        assert other.find([*values, "absent"]) == ["remote"] * len(values) + [None]
        with other.lease(list(values)) as views:
            assert views == list(values.values())
        assert other.find(["odd"]) == ["memory"]
        assert other.put("odd", values["odd"]) and other.flush()
        assert "chunks_sent" not in other.stats()


def test_a_compressed_value_is_read_by_a_host_that_does_not_compress(server, host):
    data = kv_like(3 << 20, 1)
    with host(server.url, compression="on") as one, host(server.url, compression="off") as other:
        assert one.put("a", data) and one.flush()
        name = name_of(one._key("a"))
        (size,) = server.tier().sizes([name])
        assert size < 0.7 * len(data)
        assert other.find(["a"]) == ["remote"] and other.get("a") == data
        assert other.put("a", data) and other.flush()
        assert server.tier().sizes([name]) == [size] and "chunks_sent" not in other.stats()


@pytest.mark.parametrize("first, second", [("on", "off"), ("off", "on")])
def test_a_value_hits_if_its_format_has_changed_since_the_lookup(valkey, host, first, second):
    data = kv_like(1 << 20, 1)
    with host(valkey.url, compression=first) as one, host(valkey.url) as reader:
        assert one.put("a", data) and one.flush() and reader.find(["a"]) == ["remote"]
        with host(valkey.url, compression=second) as two:
            assert two.put("a", data) and two.flush()
        stored = valkey.tier().read(name_of(one._key("a")))
        assert chunk.is_compressed(stored) == (second == "on")
        assert reader.get("a") == data and "damaged_chunks" not in reader.stats()


@pytest.fixture
def no_other_stores(monkeypatch):
    """`ucm clear` asks every store on the host, and tests that run beside these freeze theirs."""
    monkeypatch.setattr("ucm.store.handshake.find_servers", list)


@pytest.mark.usefixtures("no_other_stores")
def test_clear_deletes_a_namespace_where_the_tier_can_list(server, host, tmp_path, capfd):
    for name in ("leaves", "stays"):
        with host(server.url, namespace=name) as store:
            assert store.put("a", value(1)) and store.put("b", b"") and store.flush()
    flags = ["--disk-path", str(tmp_path), "--remote-url", server.url, "--namespace", "leaves"]
    can_list = not isinstance(server, servers.Mooncake)
    assert cli.main(["clear", "--yes", *flags]) == (0 if can_list else 1)
    host.log = "".join(capfd.readouterr())
    assert ("2 chunks (204 KiB) from remote" if can_list else "cannot list") in host.log
    for name, kept in (("leaves", not can_list), ("stays", True)):
        with host(server.url, namespace=name) as store:
            assert store.get("a") == (value(1) if kept else None)


@pytest.mark.usefixtures("no_other_stores")
def test_with_a_key_the_tier_gets_only_ciphertext_and_gives_nothing_else(server, host, tmp_path):
    keys = [write_keys(tmp_path / name, key) for name, key in (("old", OLD), ("new", NEW))]
    with host(server.url, key_file=keys[0]) as one, host(server.url) as plain:
        assert one.put("a", value(1)) and one.flush() and plain.put("b", value(2)) and plain.flush()
        assert plain.get("a") is None and one.get("b") is None
        name = f"v1-encrypted/{one._key('a').hex()}"
        unencrypted = name_of(one._key("b"))
    tier = server.tier()
    stored = bytes(tier.read(name))
    assert value(1)[:16] not in stored
    with host(server.url, key_file=keys[1]) as two:
        assert two.get("a") is None and two.stats()["unknown_keys"] == 1
    assert bytes(tier.read(name)) == stored
    tier.write(unencrypted.replace("v1", "v1-encrypted"), memoryview(bytes(tier.read(unencrypted))))
    with host(server.url, key_file=keys[0]) as three:
        assert three.get("a") == value(1) and three.get("b") is None
        assert three.stats()["damaged_chunks"] == 1
    if not isinstance(server, servers.Mooncake):
        flags = ["--disk-path", str(tmp_path), "--remote-url", server.url]
        assert cli.main(["clear", "--yes", *flags]) == 0
        assert tier.sizes([name]) == [0]


def test_doctor_tries_the_tier_and_shows_no_password(valkey, host, monkeypatch, capfd):
    monkeypatch.setattr("ucm.cli.doctor._engine", list)
    assert cli.main(["doctor", "--remote-url", valkey.url]) == 0
    assert cli.main(["doctor", "--remote-url", valkey.url.replace(PASSWORD, PASSWORD * 2)]) == 1
    host.log = "".join(capfd.readouterr())
    assert "stores and reads" in host.log and "Check its address and credentials" in host.log


@pytest.mark.parametrize("damage", ["flipped", "cut", "swapped"])
def test_a_damaged_value_is_a_miss_and_is_replaced(server, host, damage):
    with host(server.url) as one:
        assert one.put("a", value(1)) and one.put("b", value(2)) and one.flush()
        name, other = (name_of(one._key(key)) for key in "ab")
    tier = server.tier()
    data = bytearray(tier.read(other if damage == "swapped" else name))
    if damage == "flipped":
        data[9000] ^= 1
    elif damage == "cut":
        del data[8192:]
    tier.write(name, memoryview(data))
    with host(server.url) as two:
        assert two.get("a") is None and two.stats()["damaged_chunks"] == 1
        assert two.put("a", value(1))
    with host(server.url) as three:
        assert three.get("a") == value(1)


def test_the_interface_tells_of_an_absent_name(server):
    tier = server.tier()
    tier.write("here", memoryview(b"12345"))
    assert list(tier.sizes(["gone", "here", "gone"])) == [0, 5, 0]
    assert tier.read("gone") is None and bytes(tier.read("here")) == b"12345"
    tier.delete(["gone", "here"])
    assert list(tier.sizes(["here"])) == [0]


def test_a_user_who_may_not_list_a_clusters_slots_is_told_so_and_served_once_allowed(server):
    if not isinstance(server, servers.ValkeyCluster):
        pytest.skip("only a cluster has slots")
    names = [str(number) for number in range(20)]  # These are enough to reach every node.
    server.cli("acl", "setuser", "ucm", "-cluster|slots")
    try:
        tier = server.tier()
        with pytest.raises(OSError, match="must be allowed CLUSTER SLOTS"):
            tier.sizes(names)
    finally:
        server.cli("acl", "setuser", "ucm", "+cluster|slots")
    assert tier.sizes(names) == [0] * len(names)


def test_max_age_goes_by_its_clock(server, host):
    tier = backends.find_tier(server.url).load()(server.url, 30)
    if not isinstance(server, servers.Mooncake):  # Mooncake has no clock.
        assert time.time() - 1 <= tier.read_clock() <= time.time() + 1
    with host(server.url, max_age="1h") as one, host(server.url, max_age="1h") as other:
        assert one.put("young", b"x") and one.flush() and other.get("young") == b"x"
        assert "clock_errors" not in other.stats()


def test_the_benchmark_measures_it_and_cleans_up(server, monkeypatch, capsys):
    works, work = [], bench.StorePass
    monkeypatch.setattr(bench, "StorePass", lambda *args: works.append(work(*args)) or works[-1])
    sizes = ["--chunk-kib", "100", "--mib", "1", "--rounds", "1"]
    assert cli.main(["bench", "store", "--remote-url", server.url, *sizes]) == 0
    output = capsys.readouterr().out
    # Each of the three mixes has a table of speeds, and one of processor time.
    assert output.count("its client library alone") == 6 and PASSWORD not in output
    assert not any(server.tier().sizes([name_of(key) for key in works[0].reads]))


@pytest.mark.slow
def test_a_server_that_freezes_costs_hits_and_is_used_again(server, host):
    with host(server.url) as one, host(server.url, load_timeout=1) as other:
        assert one.put("before", value(1)) and one.flush()
        until(lambda: other.find(["before"]) == ["remote"])
        server.freeze()
        try:
            assert other.get("before") is None and other.get("absent") is None
            assert other.put("during", value(2)) and other.get("during") == value(2)
            until(lambda: other.stats().get("remote_outages"))
        finally:
            server.signal(signal.SIGCONT)
        until(lambda: other.get("before") == value(1))
        until(lambda: one.get("during") == value(2))
        until(lambda: other.stats()["memory_held"] == 0)


@pytest.mark.slow
def test_a_server_killed_while_reads_wait_gives_no_wrong_byte_and_comes_back(server, host):
    values = {str(n): value(n, 2 << 20) for n in range(20)}
    read_before = list(values)[:10]
    with host(server.url) as one, host(server.url, load_timeout=30) as other:
        assert all(one.put(key, data) for key, data in values.items()) and one.flush()
        until(lambda: all(other.find(list(values))))
        assert all(other.get(key) == values[key] for key in read_before)
        # A frozen server answers none of the other reads, so the kill is sure to interrupt them.
        server.freeze()
        connection = other._connection
        lease = connection.lease([other._key(key) for key in values], 30)
        try:
            until(lambda: other.stats()["memory_held"] > 10 * chunk.slot_size(2 << 20))
            assert not lease.done
        finally:
            server.kill()
        slots = connection.wait(lease, 40)
        assert slots[10:] == [None] * 10
        for key, slot in zip(read_before, slots, strict=False):
            assert connection.wire.pool[slot.offset :][: slot.length] == values[key]
        connection.release(lease)
        assert one.put("during", value(99)) and not one.flush()
        with host(server.url) as started_meanwhile:
            assert started_meanwhile.get("during") is None
            server.start()
            until(lambda: started_meanwhile.get("during") == value(99), 90)
        until(lambda: other.stats()["memory_held"] == 0)


@pytest.mark.slow
def test_a_server_killed_in_the_middle_of_a_value_gives_a_miss_and_no_torn_chunk(server, host):
    if isinstance(server, servers.ValkeyCluster | servers.Mooncake):
        pytest.skip("its values do not pass through the address in its URL")
    data = value(1, 8 << 20)
    with (
        proxies.tcp(server.port) as proxy,
        host(server.url) as writer,
        host(proxies.through(proxy, server), load_timeout=30) as reader,
        ThreadPoolExecutor() as threads,
    ):
        assert writer.put("a", data) and writer.flush()
        until(lambda: reader.find(["a"]) == ["remote"])
        proxy.reply_bytes = 3 << 20
        reading = threads.submit(reader.get, "a")
        assert proxy.stalled.wait(30) and not reading.done()
        server.kill()
        try:
            assert reading.result() is None and reader.find(["a"]) != ["memory"]
            until(lambda: reader.stats()["memory_held"] == 0)
        finally:
            server.start()  # The next test uses the same server.


def test_a_full_server_still_serves_and_gets_the_rest_later(valkey, host):
    with host(valkey.url) as one, host(valkey.url) as other:
        assert one.put("fits", value(1)) and one.flush()
        valkey.cli("config", "set", "maxmemory", "1")
        assert one.put("refused", value(2)) and not one.flush()
        assert one.stats()["remote_write_errors"] and "remote_outages" not in one.stats()
        assert other.get("fits") == value(1)
        valkey.cli("config", "set", "maxmemory", "0")
        until(lambda: other.get("refused") == value(2))


def test_a_chunk_that_the_server_never_takes_is_given_up(valkey, host):
    valkey.cli("config", "set", "proto-max-bulk-len", "1mb")
    with host(valkey.url) as store:
        assert store.put("too large", bytes(2 << 20))
        until(lambda: store.put(secrets.token_hex(), b"x") and store.flush())
        assert store.stats()["remote_write_errors"] and store.find(["too large"]) == ["memory"]


@pytest.mark.slow
def test_a_full_mooncake_takes_what_it_can(host, tmp_path):
    server = servers.Mooncake(tmp_path)
    server.size = 16 << 20
    with server, host(server.url) as one, host(server.url) as other:
        assert all(one.put(str(n), value(n, 2 << 20)) for n in range(20))
        one.flush()
        answers = [other.get(str(n)) for n in range(20)]
        assert any(answers) and not all(answers)
        assert all(data in (None, value(n, 2 << 20)) for n, data in enumerate(answers))


@pytest.mark.parametrize("query, seconds", [("", 7 * 86400), ("?ttl=90", 90), ("?ttl=0", -1)])
def test_a_value_in_valkey_expires(valkey, host, query, seconds):
    with host(valkey.url + query) as store:
        assert store.put("a", b"x") and store.flush()
        left = int(valkey.cli("ttl", f"ucm/{name_of(store._key('a'))}"))
    assert left == pytest.approx(seconds, rel=0.5)


def test_a_password_may_come_from_the_environment_and_is_never_shown(
    valkey, host, monkeypatch, capfd
):
    monkeypatch.setenv("VALKEYCLI_AUTH", PASSWORD)
    with host(f"redis://127.0.0.1:{valkey.port}") as store:
        assert store.put("a", b"x") and store.flush()
    with host(valkey.url.replace(PASSWORD, f"{PASSWORD}-wrong")) as store:
        until(lambda: store.stats()["remote_outages"])
        with open(f"/proc/{store._connection.wire._member.server_pid}/cmdline") as file:
            assert PASSWORD not in file.read()
    host.log = capfd.readouterr().err
    assert f"leaves out valkey://127.0.0.1:{valkey.port} for now: invalid username" in host.log


@pytest.mark.parametrize(
    "url, cause",
    [
        (f"ftp://:{PASSWORD}@host", "its scheme is none of mooncake, redis"),
        (f"host:{PASSWORD}", "must be a URL"),
        (f"valkey://:{PASSWORD}/rest@host", "percent-encoded"),
        (f"valkey://:12?{PASSWORD}@host", "percent-encoded"),
        (f"valkey://:{PASSWORD}@host?ttl=7d", "its option ttl must be a whole number"),
        ("s3://bucket?endpont=x", "its option endpont is none of endpoint, region"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(host, url, cause):
    with pytest.raises(ValueError, match=f"remote_url: .*{cause}") as refusal:
        host(url)
    assert PASSWORD not in str(refusal.value)


def test_a_missing_library_is_named(host, monkeypatch):
    monkeypatch.setattr(backends, "find_spec", lambda _: None)
    with pytest.raises(ValueError, match=r"pip install 'unified-cache-manager\[s3\]'"):
        host("s3://bucket")


def test_a_third_party_adds_a_tier_by_an_entry_point(host, tmp_path, monkeypatch):
    (tmp_path / "shelf.py").write_text(
        textwrap.dedent("""
        import time
        from pathlib import Path

        time.sleep(1.1)  # A library that is slow to load does not make its tier slow.

        class Tier:
            probes = 8
            def __init__(self, url, timeout):
                self.file = lambda name: Path(url[8:], name.replace("/", "-"))
            def sizes(self, names):
                return [len(self.read(name) or b"") for name in names]
            def read(self, name):
                return self.file(name).read_bytes() if self.file(name).exists() else None
            def write(self, name, value):
                self.file(name).write_bytes(value)
        """)
    )
    info = tmp_path / "shelf-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: shelf\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[ucm.remote_tiers]\nshelf = shelf:Tier\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with host(f"shelf://{tmp_path}") as one:
        assert one.put("a", value(1))
    with host(f"shelf://{tmp_path}") as other:
        assert other.find(["a"]) == ["remote"] and other.get("a") == value(1)
        assert "remote_errors" not in other.stats()


def test_s3_does_not_ask_for_the_hosts_role_when_that_is_switched_off(monkeypatch, tmp_path, capfd):
    # This listener stands in for both S3 and the metadata service.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        monkeypatch.setattr("ucm.cli.doctor._engine", list)
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", address)
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "PROFILE"):
            monkeypatch.delenv(f"AWS_{name}", raising=False)
        assert cli.main(["doctor", "--remote-url", f"s3://bucket?endpoint={address}"]) == 1
        assert "AWS_EC2_METADATA_DISABLED" in capfd.readouterr().out
        assert not select.select([listener], [], [], 0)[0]
