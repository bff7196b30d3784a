"""Real stores that are each other's peers, on loopback."""

from tests.store.clients import server_of
from tests.waiting import until
from ucm.store import Client, messages

SETTINGS = {"cpu_size": "64MiB", "disk_size": 0, "peer_address": "127.0.0.1"}


def start(directory, **settings):
    """Start one more host's store, which needs a moment to join the Valkey server `directory`."""
    return Client(**SETTINGS | {"peer_directory": directory.url} | settings)


def ask(client, request):
    connection = client._connection
    return connection.wait(connection.ask(request), 30)


def peer_status(client):
    return ask(client, messages.Status()).tiers["peer"]


def joined(*clients):
    """Wait until each store's peer tier works."""
    until(lambda: all(peer_status(client).readable for client in clients))


def mover_of(client):
    """The process of a store's transport."""
    (mover,) = server_of(client).children()
    return mover


def put(client, values):
    """Save values, and wait until the directory has heard of them."""
    assert all(client.put(key, value) for key, value in values.items())
    assert client.flush()
