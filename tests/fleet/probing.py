"""Asks a store's HTTP probes, as Kubernetes would."""

import urllib.error

from tests.fleet.servers import fetch


def probe(port, name):
    """Return a probe's text, with its status code in front if it has failed."""
    try:
        return fetch(port, name).strip()
    except urllib.error.HTTPError as error:
        return f"{error.code} {error.read().decode().strip()}"
