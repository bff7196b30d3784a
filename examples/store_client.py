"""Use the store without vLLM: python examples/store_client.py FOLDER. Run it twice."""

import sys

from ucm.store import Client

with Client(cpu_size="64MiB", disk_path=sys.argv[1], disk_size="1GiB") as store:
    (tier,) = store.find(["greeting"])
    if tier:
        print(f"from {tier}: {store.get('greeting')!r}")
    else:
        store.put("greeting", b"hello")
        print("stored")
