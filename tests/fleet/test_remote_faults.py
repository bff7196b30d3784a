"""Faults that one kind of remote tier has, against its real server."""

import re
import secrets
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from tests.fleet import proxies, servers
from tests.fleet.proxies import through
from tests.fleet.servers import host
from tests.store.clients import MIB, server_of, value
from tests.waiting import until
from ucm.store.catalog import ChunkFilter
from ucm.store.core.remote.tier import name_of
from ucm.store.messages import Erase

pytestmark = pytest.mark.slow


def test_a_slow_valkey_takes_little_memory_beyond_the_pool(tmp_path):
    def read_and_write():
        assert all(store.put(key, data) for key in keys) and store.flush()
        store._ask(Erase(ChunkFilter(), pretend=False))
        with store.lease(keys) as views:
            assert all(bytes(view) == data for view in views)

    keys = list("abcdef")
    data = value(1, MIB) * 32
    most = 0
    with (
        servers.Valkey(tmp_path) as server,
        proxies.tcp(server.port, pause=0.005) as proxy,
        host(through(proxy, server), cpu_size="260MiB", load_timeout=60) as store,
        ThreadPoolExecutor() as threads,
    ):
        status = Path(f"/proc/{server_of(store).pid}/status")
        work = threads.submit(read_and_write)
        while wait([work], 0.01).not_done:
            most = max(most, int(re.search(r"RssAnon:\s+(\d+)", status.read_text())[1]) << 10)
        work.result()
    assert 0 < most < 150e6


def works_again(writer, url):
    """Check that what `writer` stores now reaches a new host through `url`."""
    keys = [secrets.token_hex() for _ in range(20)]  # These are enough to reach every node.
    assert all(writer.put(key, key.encode()) for key in keys)
    until(writer.flush)
    with host(url) as reader:
        assert [reader.get(key) for key in keys] == [key.encode() for key in keys]


def test_valkey_is_written_again_after_a_failover_behind_one_address(tmp_path):
    with (
        servers.Valkey(tmp_path) as old,
        servers.Valkey(tmp_path) as new,
        proxies.tcp(old.port) as address,
        host(through(address, old)) as store,
    ):
        url = through(address, old)
        works_again(store, url)
        # The old primary keeps its connections, and refuses writes.
        old.cli("replicaof", "127.0.0.1", new.port)
        address.target = new.port
        works_again(store, url)


def test_a_valkey_cluster_is_used_again_after_the_node_of_its_url_has_failed_over(tmp_path):
    with servers.ValkeyCluster(tmp_path) as cluster:
        replica = servers.free_port()
        primary = cluster.cli("cluster", "myid").strip()
        options = ["--cluster-enabled", "yes", "--cluster-config-file", "replica.conf"]
        cluster.node(replica, "--port", replica, *options)
        cluster.cli("cluster", "meet", "127.0.0.1", cluster.port, port=replica)
        until(lambda: "OK" in cluster.cli("cluster", "replicate", primary, port=replica))
        until(lambda: "link_status:up" in cluster.cli("info", "replication", port=replica))
        until(
            lambda: all("slave" in cluster.cli("cluster", "nodes", port=p) for p in cluster.ports)
        )
        with host(cluster.url) as store:
            works_again(store, cluster.url)
            cluster.processes[0].kill()
            assert all(store.put(str(n), b"meanwhile") for n in range(20)) and not store.flush()
            cluster.cli("cluster", "failover", "takeover", port=replica)
            works_again(store, cluster.url.replace(str(cluster.port), str(replica)))


@pytest.mark.parametrize("rules", ["+@all -@dangerous", "-@all +@read +@write +time"])
def test_a_valkey_user_needs_no_dangerous_command(tmp_path, rules):
    with servers.Valkey(tmp_path) as server:
        assert server.cli("acl", "setuser", "ucm", *rules.split()).strip() == "OK"
        assert "no permissions" in server.cli("acl", "dryrun", "ucm", "info")
        tier = server.tier()
        tier.write("here", memoryview(b"12345"))
        assert tier.sizes(["here"]) == [5]
        assert list(tier.starts("h", 2)) == [("here", b"12")]
        assert tier.read_clock() > 0
        tier.delete(["here"])
        assert tier.read("here") is None


def test_chunks_that_mooncake_has_moved_to_ssd_are_found_and_read(tmp_path, monkeypatch):
    monkeypatch.setenv("MOONCAKE_OFFLOAD_LOCAL_BUFFER_SIZE_BYTES", str(64 * MIB))
    monkeypatch.setenv("MOONCAKE_OFFLOAD_HEARTBEAT_INTERVAL_SECONDS", "1")
    monkeypatch.setenv("MOONCAKE_OFFLOAD_BUCKET_KEYS_LIMIT", "1")
    server = servers.Mooncake(tmp_path)
    server.size = 16 * MIB
    server.ssd = tmp_path / "ssd"
    server.ssd.mkdir()
    with server, host(server.url) as writer, host(server.url) as reader:
        assert writer.put("old", value(1, 2 * MIB)) and writer.flush()
        library = server.tier()._store
        name = f"ucm/{name_of(writer._key('old'))}"
        # Write twice Mooncake's memory. To check on the chunk meanwhile would count as a use of it.
        for n in range(16):
            until(lambda n=n: library.put(str(n), bytes(2 * MIB)) == 0)
        assert [each.is_local_disk_replica() for each in library.get_replica_desc(name)] == [True]
        assert reader.find(["old"]) == ["remote"] and reader.get("old") == value(1, 2 * MIB)
