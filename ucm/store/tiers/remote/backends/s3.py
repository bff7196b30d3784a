"""S3, and what speaks its protocol."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from obstore.exceptions import GenericError
from obstore.store import S3Store

from ucm.store.tiers.remote.backends import Throttled, options, public

if TYPE_CHECKING:
    from obstore.store import BackoffConfig, S3CredentialProvider

# The pauses add up to less than the second after which the store takes a lookup for slow.
RETRIES = 4
BACKOFF: "BackoffConfig" = {
    "init_backoff": timedelta(milliseconds=25),
    "max_backoff": timedelta(milliseconds=200),
}
# The variables of each other way to get credentials, or to do without.
CREDENTIALS = [
    ["ACCESS_KEY_ID"],
    ["WEB_IDENTITY_TOKEN_FILE", "ROLE_ARN"],
    ["CONTAINER_CREDENTIALS_RELATIVE_URI"],
    ["CONTAINER_CREDENTIALS_FULL_URI", "CONTAINER_AUTHORIZATION_TOKEN_FILE"],
    ["SKIP_SIGNATURE"],
]


@contextmanager
def _telling_throttling() -> Iterator[None]:
    """S3 answers 503 to ask for a lower rate. obstore has the status only in its message."""
    try:
        yield
    except GenericError as error:
        if "status code: 503" in str(error):
            raise Throttled("it asks for fewer requests (503)") from None
        raise


class Tier:
    probes = 32  # Each is a request of its own.

    def __init__(self, url: str, timeout: float) -> None:
        config: dict[str, Any] = {k: v for k, v in options(url, "s3").items() if v}
        named = [config.get("endpoint"), *map(os.environ.get, ("AWS_ENDPOINT_URL", "AWS_ENDPOINT"))]
        endpoint = next(filter(None, named), "")
        wait = timedelta(seconds=timeout)
        client: Any = {"allow_http": endpoint.startswith("http://"), "connect_timeout": wait}
        if bundle := os.environ.get("AWS_CA_BUNDLE"):
            with open(bundle) as file:
                client["root_certificate"] = file.read()
        if not (profile := _profile()):
            _respect_disabled_metadata()
        self._store = S3Store.from_url(
            public(url),
            client_options=client,
            retry_config={"max_retries": RETRIES, "backoff": BACKOFF, "retry_timeout": wait},
            credential_provider=profile,
            **config,
        )

    @_telling_throttling()
    def sizes(self, names: Sequence[str]) -> Sequence[int]:
        async def size(name: str) -> int:
            try:
                return (await self._store.head_async(name))["size"]
            except FileNotFoundError:
                return 0

        async def sizes() -> list[int]:
            return await asyncio.gather(*map(size, names))

        return asyncio.run(sizes())

    @_telling_throttling()
    def read(self, name: str) -> memoryview | None:
        try:
            return memoryview(self._store.get(name).bytes())
        except FileNotFoundError:
            return None

    @_telling_throttling()
    def write(self, name: str, value: memoryview) -> None:
        self._store.put(name, value, use_multipart=False)

    def starts(self, prefix: str, size: int) -> Iterator[tuple[str, bytes]]:
        for page in self._store.list(prefix):
            for name, length in ((each["path"], min(each["size"], size)) for each in page):
                with suppress(FileNotFoundError):
                    start = self._store.get_range(name, start=0, length=length) if length else b""
                    yield name, bytes(start)

    def delete(self, names: Sequence[str]) -> None:
        self._store.delete(list(names))

    @_telling_throttling()
    def read_clock(self) -> float:
        """S3 dates each object, in whole seconds."""
        self._store.put("clock", b"", use_multipart=False)
        return self._store.head("clock")["last_modified"].timestamp() + 0.5


def _respect_disabled_metadata() -> None:
    """obstore asks EC2's metadata service when it has nothing else, whatever AWS's switch says."""
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true":
        return
    if not any(all(f"AWS_{name}" in os.environ for name in names) for names in CREDENTIALS):
        raise ValueError(
            "S3 has no credentials, and AWS_EC2_METADATA_DISABLED rules out the host's"
        )


def _profile() -> "S3CredentialProvider | None":
    """obstore reads AWS's variables and roles by itself, but the files in ~/.aws only by boto3."""
    files = os.environ.get("AWS_SHARED_CREDENTIALS_FILE") or os.path.expanduser(
        "~/.aws/credentials"
    )
    wanted = "AWS_PROFILE" in os.environ or os.path.exists(files)
    if "AWS_ACCESS_KEY_ID" in os.environ or not wanted:
        return None
    if not find_spec("boto3"):
        raise ValueError("an AWS profile needs: pip install boto3")
    from obstore.auth.boto3 import Boto3CredentialProvider

    return Boto3CredentialProvider()
