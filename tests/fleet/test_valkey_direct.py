"""Values that go straight from Valkey's socket into a slot."""

import random
import signal

import pytest
from valkey import exceptions

from tests.fleet.servers import Valkey, ValkeyCluster, ValkeyWithTls
from ucm.store.core.remote.backends.valkey import ValkeyBackend

VALUE = random.Random(0).randbytes(300_000)


@pytest.mark.parametrize(
    "kind, query", [(Valkey, ""), (Valkey, "?protocol=3"), (ValkeyWithTls, ""), (ValkeyCluster, "")]
)
def test_a_value_of_any_size_leaves_the_connection_in_step(kind, query, tmp_path):
    with kind(tmp_path) as server:
        backend = ValkeyBackend(server.url + query, 5)
        backend.write("value", memoryview(VALUE))
        for room in (len(VALUE), 4096, len(VALUE) - 1, len(VALUE) + 5):
            memory = memoryview(bytearray(room + 100))
            assert backend.read_into("absent", memory[:room]) == 0
            assert backend.read_into("value", memory[:room]) == len(VALUE)
            assert room < len(VALUE) or memory[: len(VALUE)] == VALUE
            assert not any(memory[min(room, len(VALUE)) :])
            assert backend.sizes(["value", "absent"]) == [len(VALUE), 0]


def test_the_servers_error_is_raised_and_a_late_reply_is_never_taken_for_the_next(tmp_path):
    slot = memoryview(bytearray(len(VALUE)))
    with Valkey(tmp_path) as server:
        backend = ValkeyBackend(server.url + "?socket_timeout=1", 5)
        backend.write("value", memoryview(VALUE))
        backend.write("other", memoryview(b"other"))
        server.cli("LPUSH", "ucm/list", "item")
        with pytest.raises(exceptions.ResponseError, match="WRONGTYPE"):
            backend.read_into("list", slot)

        server.signal(signal.SIGSTOP)
        with pytest.raises(exceptions.TimeoutError):
            backend.read_into("value", slot)
        server.signal(signal.SIGCONT)
        assert backend.read_into("other", slot) == 5 and slot[:5] == b"other"
