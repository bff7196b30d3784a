"""The interface of a remote tier, and how a URL finds one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import Protocol
from urllib.parse import parse_qsl, unquote, urlsplit

GROUP = "ucm.remote_tiers"  # Of entry points. Each is named after its URL scheme.

# By scheme: the module here, which has the name of its extra, and the library that it needs.
_BUILT_IN = {
    **dict.fromkeys(["valkey", "valkeys", "redis", "rediss"], ("valkey", "valkey")),
    "s3": ("s3", "obstore"),
    "mooncake": ("mooncake", "mooncake"),
}
# With their defaults. Valkey's library takes more.
OPTIONS = {
    "valkey": {"ttl": str(7 * 86400)},  # Most hosted servers evict only keys that expire.
    "s3": {"endpoint": "", "region": ""},
    "mooncake": {
        "protocol": "tcp",
        "devices": "",
        "metadata": "P2PHANDSHAKE",
        "hostname": "",
        "buffer_mib": "1024",
    },
}
_SECRET_WORDS = ("auth", "key", "pass", "secret", "token")


class Throttled(OSError):
    """The other system works, but asks for fewer requests. That is no outage."""


class RemoteTier(Protocol):
    """Byte strings by name, on another system. UCM calls these methods from several threads at
    once. They block, and raise anything on failure. UCM adds deadlines and checksums."""

    probes: int  # How many names one call of `sizes` can cheaply take.

    def __init__(self, url: str, timeout: float) -> None:
        """No call should wait longer than `timeout` seconds for a sign of life."""

    def sizes(self, names: Sequence[str]) -> Sequence[int]:
        """In one round trip, if none is there. 0 stands for a name that is not there."""

    def read(self, name: str) -> bytes | memoryview | None:
        """Any buffer with the value, or None if the name is not there."""

    def write(self, name: str, value: memoryview) -> None:
        """Replace the value, all at once. The buffer must not be used after the call."""

    def delete(self, names: Sequence[str]) -> None:
        """Those that are there. The system itself must remove what grows old."""

    # A tier may also have `starts(prefix, size)`, which yields the name and the first bytes of each
    # value whose name starts so. `ucm clear` needs it.
    # A built-in tier may have `read_into(name, slot)`, which needs no buffer for a whole value. It
    # returns the value's size, or 0 if the name is not there; more than `len(slot)` if too long.
    # It may also have `read_clock()`, which returns the other system's time in seconds since 1970.


def find_tier(url: str) -> EntryPoint:
    """Imports nothing. Raises ValueError if no tier serves the URL."""
    scheme = urlsplit(url).scheme
    others = {entry.name: entry for entry in entry_points(group=GROUP)}
    if scheme in others:
        return others[scheme]
    if scheme not in _BUILT_IN:
        raise ValueError(f"its scheme is none of {', '.join(sorted({*_BUILT_IN, *others}))}")
    module, library = _BUILT_IN[scheme]
    if not find_spec(library):
        raise ValueError(f"{scheme}:// needs: pip install 'unified-cache-manager[{module}]'")
    options(url, module)
    return EntryPoint(scheme, f"{__name__}.{module}:Tier", GROUP)


def options(url: str, module: str) -> dict[str, str]:
    given, known = dict(parse_qsl(urlsplit(url).query)), OPTIONS[module]
    for name, value in given.items():
        if name not in known and module != "valkey":
            raise ValueError(f"its option {name} is none of {', '.join(sorted(known))}")
        if known.get(name, "").isdecimal() and not value.isdecimal():
            raise ValueError(f"its option {name} must be a whole number")
    return known | given


def public(url: str) -> str:
    """For logs: without the user, the password and the options."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


@contextmanager
def failures_as(kind: type[Exception], url: str) -> Iterator[None]:
    """For a command that calls a tier itself."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - Each library has errors of its own.
        cause = redact(" ".join(str(error).split()), url) or "it does not answer"
        raise kind(f"{public(url)}: {cause:.400}") from None


def secrets_in(url: str) -> list[str]:
    parts = urlsplit(url)
    named = [v for k, v in parse_qsl(parts.query) if any(w in k.lower() for w in _SECRET_WORDS)]
    return [*([parts.password, unquote(parts.password)] if parts.password else []), *named]


def redact(text: str, url: str) -> str:
    """A library's error may repeat what it was given."""
    words = ("PASSWORD", "SECRET", "TOKEN", "CLI_AUTH")
    hidden = [v for k, v in os.environ.items() if len(v) > 3 and any(w in k for w in words)]
    for secret in sorted([*secrets_in(url), *hidden], key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
