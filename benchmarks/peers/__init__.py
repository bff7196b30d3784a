"""UCM beside other caches. `benchmarks/peers/install` fetches them into folders of their own."""

import os
from pathlib import Path

HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ucm-dev/peers")
# These variables keep the peers from sending usage statistics.
QUIET = {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1"}
