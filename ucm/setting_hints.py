"""Says what to write in place of a setting that UCM does not know.

A key of LMCache's gets advice of its own, since the key of UCM's that looks most like it often
means something else. These keys are those of LMCache 0.5.7.
"""

import difflib
from collections.abc import Iterable

MISSPELLING_CUTOFF = 0.8  # A key that is this similar to a setting's, by difflib, misspells it.
LMCACHE_PREFIX = "lmcache."  # In `kv_connector_extra_config`, LMCache's keys begin with this.
LMCACHE_NESTED_KEY = "extra_config"  # In LMCache's file, this key holds further keys.

_SIZE = "with a unit such as 64GiB, and for all of the engine's ranks together"
_DISK_PATH = "UCM's is disk_path, which takes folders without file://"
_TIMEOUT = "UCM's is load_timeout, with a unit such as 10s"
_SHARED_STORE = "UCM's shared store is `ucm serve`, and the setting server names its socket"
_DISAGGREGATION = (
    "leave it out, and give prefillers the kv_role kv_producer and decoders kv_consumer, "
    "with one disk_path or remote_url"
)
_PEERS = "UCM's stores find each other through peer_directory"
_NO_BLENDING = "leave it out, since UCM reuses only a prompt's prefix"

_BY_LMCACHE_KEY = {
    "chunk_size": "UCM's is chunk_tokens",
    "local_cpu": "leave it out, since UCM's memory tier is always on",
    "max_local_cpu_size": f"UCM's is cpu_size, {_SIZE}",
    "local_cpu_use_hugepages": "leave it out, since UCM asks for huge pages by itself",
    "reserve_local_cpu_size": "leave it out, and choose a cpu_size that leaves that much free",
    "local_disk": _DISK_PATH,
    "max_local_disk_size": f"UCM's is disk_size, {_SIZE}",
    "local_disk_path_sharding": "leave it out, since UCM spreads chunks over all of disk_path",
    "gds_path": _DISK_PATH,
    "remote_serde": "leave it out, since UCM never stores KV with a loss",
    "use_layerwise": "leave it out, since UCM chooses how to load each hit",
    "enable_async_loading": "leave it out, since UCM chooses how to load each hit",
    "min_retrieve_tokens": "leave it out, since UCM recomputes a hit where that is faster",
    "save_decode_cache": "leave it out, since UCM always saves replies",
    "save_unfull_chunk": "leave it out, since UCM always saves a prompt's last, shorter chunk",
    "pre_caching_hash_algorithm": "leave it out, since UCM's keys are the same in every process",
    "cache_policy": "leave it out, since UCM has one eviction policy, which learns from traffic",
    "blocking_timeout_secs": _TIMEOUT,
    "lookup_timeout_ms": _TIMEOUT,
    "enable_kv_events": "leave it out, since UCM follows vLLM's --kv-events-config",
    LMCACHE_NESTED_KEY: "leave it out, since UCM's settings are flat",
    "enable_blending": _NO_BLENDING,
    "enable_p2p": _PEERS,
    "enable_pd": _DISAGGREGATION,
    "enable_xpyd": _DISAGGREGATION,
    "mp.host": _SHARED_STORE,
    "mp.port": _SHARED_STORE,
    "mp.server_urls": _SHARED_STORE,
    "mp_host": _SHARED_STORE,
    "mp_port": _SHARED_STORE,
}
# These stand for whole families of LMCache's keys, by how their names begin.
_BY_LMCACHE_FAMILY = {"blend_": _NO_BLENDING, "p2p_": _PEERS, "pd_": _DISAGGREGATION}


def explain_unknown(key: str, known: Iterable[str]) -> str:
    """Return the rest of a sentence that begins with the unknown `key`, such as `is unknown`."""
    advice = _lmcache_advice(key.removeprefix(LMCACHE_PREFIX))
    if advice:
        return f"is LMCache's; {advice}"
    if key.startswith(LMCACHE_PREFIX):
        return "is LMCache's; leave it out"
    nearest = difflib.get_close_matches(key, known, n=1, cutoff=MISSPELLING_CUTOFF)
    return f"is unknown; the nearest is {nearest[0]}" if nearest else "is unknown"


def _lmcache_advice(key: str) -> str | None:
    for start, advice in _BY_LMCACHE_FAMILY.items():
        if key.startswith(start):
            return advice
    return _BY_LMCACHE_KEY.get(key)
