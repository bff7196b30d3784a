"""The backend for S3, and for other systems that speak its protocol."""

import asyncio
import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from obstore.exceptions import GenericError
from obstore.store import S3Store

from ucm.store.core.remote.backends import Throttled, options, public, s3_credentials

if TYPE_CHECKING:
    from obstore.store import BackoffConfig

# The pauses between retries add up to less than a second, after which a lookup counts as failed.
RETRIES = 4
BACKOFF: "BackoffConfig" = {
    "init_backoff": timedelta(milliseconds=25),
    "max_backoff": timedelta(milliseconds=200),
}
# AWS answers 503 to ask for a lower rate, and other providers answer 429. obstore retries both.
THROTTLING_STATUSES = (429, 503)
# Where the URL names no endpoint, the first of these variables that has a value does.
ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")


@contextmanager
def _detect_throttling() -> Iterator[None]:
    """Raises Throttled if S3 asks for a lower rate. obstore has the status only in its message."""
    try:
        yield
    except GenericError as error:
        for status in THROTTLING_STATUSES:
            if f"status code: {status}" in str(error):
                raise Throttled(f"it asks for fewer requests ({status})") from None
        raise


class S3Backend:
    """The `RemoteTier` for `s3://BUCKET/PREFIX` URLs."""

    probes = 32  # Each name takes an HTTP request of its own.

    def __init__(self, url: str, timeout: float) -> None:
        config: dict[str, Any] = {
            name: value for name, value in options(url, "s3").items() if value
        }
        endpoint = _choose_endpoint(config.get("endpoint", ""))
        if endpoint:
            config["endpoint"] = endpoint
        if "AWS_ENDPOINT_URL_S3" in os.environ:  # obstore would prefer its value to `endpoint`.
            config["aws_endpoint_url_s3"] = endpoint
        wait = timedelta(seconds=timeout)
        is_http = endpoint.lower().startswith("http://")
        client_options: Any = {"allow_http": is_http, "connect_timeout": wait}
        bundle = os.environ.get("AWS_CA_BUNDLE")
        if bundle:
            with open(bundle) as file:
                client_options["root_certificate"] = file.read()
        parts = urlsplit(public(url))
        self._store = S3Store(  # `S3Store.from_url` refuses the key `aws_endpoint_url_s3`.
            bucket=parts.netloc.partition(":")[0],
            prefix=unquote(posixpath.normpath(f"/{parts.path}")).strip("/") or None,
            client_options=client_options,
            retry_config={"max_retries": RETRIES, "backoff": BACKOFF, "retry_timeout": wait},
            credential_provider=s3_credentials.find_provider(),
            **config,
        )

    @_detect_throttling()
    def sizes(self, names: Sequence[str]) -> Sequence[int]:
        async def size(name: str) -> int:
            try:
                return (await self._store.head_async(name))["size"]
            except FileNotFoundError:
                return 0

        async def sizes() -> list[int]:
            return await asyncio.gather(*map(size, names))

        return asyncio.run(sizes())

    @_detect_throttling()
    def read(self, name: str) -> memoryview | None:
        try:
            return memoryview(self._store.get(name).bytes())
        except FileNotFoundError:
            return None

    @_detect_throttling()
    def write(self, name: str, value: memoryview) -> None:
        self._store.put(name, value, use_multipart=False)

    def starts(self, prefix: str, size: int) -> Iterator[tuple[str, bytes]]:
        for page in self._store.list(prefix):
            for listed in page:
                name = listed["path"]
                length = min(listed["size"], size)
                with suppress(FileNotFoundError):  # The object may have been deleted since.
                    start = self._store.get_range(name, start=0, length=length) if length else b""
                    yield name, bytes(start)

    def delete(self, names: Sequence[str]) -> None:
        self._store.delete(list(names))

    @_detect_throttling()
    def read_clock(self) -> float:
        """Write an object, and return the time that S3 gives it, which is cut to whole seconds."""
        self._store.put("clock", b"", use_multipart=False)
        return self._store.head("clock")["last_modified"].timestamp() + 0.5


def _choose_endpoint(in_url: str) -> str:
    """Return the endpoint that the URL or a variable names, or "" for AWS's own."""
    named = {"its option endpoint": in_url} if in_url else {}
    named |= {name: os.environ[name] for name in ENDPOINT_VARIABLES if name in os.environ}
    if not named:
        return ""
    # Empty variables give way to any other. Alone they are refused, because obstore would use them.
    source = next((name for name in named if named[name]), next(iter(named)))
    if not named[source].lower().startswith(("http://", "https://")):
        raise ValueError(f"{source} must begin with http:// or https://, or be left out")
    return named[source]
