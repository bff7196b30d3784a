"""Prefills documents ahead of traffic, so that the first question about each is already a hit.

A hit is a shared prefix. So send each document exactly as real requests will begin: here, as the
system message of a chat. It needs only Python.
"""

import argparse
import json
import os
import sys
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any


def warm(url: str, text: str, params: dict[str, int], salt: str | None) -> int:
    """Have the vLLM at `url` prefill `text`, and return the number of the prompt's tokens.

    `params` are the request's `kv_transfer_params`, and `salt` is its `cache_salt`.
    """
    body: dict[str, Any] = {"max_tokens": 1, "kv_transfer_params": params, "cache_salt": salt}
    body["messages"] = [{"role": "system", "content": text}, {"role": "user", "content": "."}]
    headers = {"Content-Type": "application/json"}
    key = os.environ.get("VLLM_API_KEY")
    if key:
        headers["Authorization"] = f"Bearer {key}"
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), headers
    )
    with urllib.request.urlopen(request, timeout=600) as response:
        return int(json.load(response)["usage"]["prompt_tokens"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", nargs="+", type=Path, help="text files in UTF-8")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="where vLLM listens")
    parser.add_argument("--pin-seconds", type=int, default=0, help="needs the setting pin_size")
    parser.add_argument("--cache-salt", help="the salt that the real requests will have")
    arguments = parser.parse_args()
    failures = 0
    params = {"pin_seconds": arguments.pin_seconds}
    for path in arguments.documents:
        try:
            text = path.read_text(encoding="utf-8-sig")
            tokens = warm(arguments.url.rstrip("/"), text, params, arguments.cache_salt)
            print(f"{path}: {tokens:,} tokens", flush=True)
        except (OSError, ValueError) as error:
            cause = error.read().decode() if isinstance(error, urllib.error.HTTPError) else error
            print(f"{path}: {cause}", file=sys.stderr)
            failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
