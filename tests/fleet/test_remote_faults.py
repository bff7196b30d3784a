"""Faults that one kind of remote tier has, against its real server."""

import re
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from tests.fleet import proxies, servers
from tests.store.test_server import MIB, server_of, value
from ucm.store import Client
from ucm.store.catalog import Choice
from ucm.store.messages import Erase

pytestmark = pytest.mark.slow


def host(url, **settings):
    return Client(remote_url=url, **{"cpu_size": "64MiB", "disk_size": 0} | settings)


def through(proxy, server):
    return server.url.replace(str(server.port), str(proxy.port))


def test_a_slow_valkey_takes_little_memory_beyond_the_pool(tmp_path):
    def read_and_write():
        assert all(store.put(key, data) for key in keys) and store.flush()
        store._ask(Erase(Choice(), pretend=False))
        with store.lease(keys) as views:
            assert all(bytes(view) == data for view in views)

    keys, data, most = list("abcdef"), value(1, MIB) * 32, 0
    with (
        servers.Valkey(tmp_path) as server,
        proxies.tcp(server.port, pause=0.005) as proxy,
        host(through(proxy, server), cpu_size="260MiB", load_timeout=60) as store,
        ThreadPoolExecutor() as threads,
    ):
        status, work = Path(f"/proc/{server_of(store).pid}/status"), threads.submit(read_and_write)
        while wait([work], 0.01).not_done:
            most = max(most, int(re.search(r"RssAnon:\s+(\d+)", status.read_text())[1]) << 10)
        work.result()
    assert 0 < most < 150e6
