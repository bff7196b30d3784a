"""`ucm bench store` on each kind of remote tier, with the tests' own servers on loopback.

Run from the repository's root: PATH=$(scripts/services):$PATH python -m benchmarks.remote_tiers
"""

import os
import sys
import tempfile

from tests.fleet import servers
from ucm import cli

os.environ.update(servers.ENVIRONMENT)
servers.Mooncake.size = 2 << 30
for kind in (servers.Valkey, servers.SeaweedFS, servers.Mooncake):
    with tempfile.TemporaryDirectory() as folder, kind(folder) as server:
        cli.main(["bench", "store", "--remote-url", server.url, *sys.argv[1:]])
