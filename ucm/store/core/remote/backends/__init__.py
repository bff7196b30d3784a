"""The interface of a *backend*, which talks to one kind of remote system, and how to find one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import NamedTuple, Protocol
from urllib.parse import parse_qsl, unquote, urlsplit

# Other packages add backends through this group of entry points, each named after its URL scheme.
GROUP = "ucm.remote_tiers"


class _BuiltIn(NamedTuple):
    """A backend that comes with UCM."""

    module: str  # The module in this package. The pip extra that installs `library` has this name.
    class_name: str
    library: str


_VALKEY = _BuiltIn("valkey", "ValkeyBackend", library="valkey")
_BUILT_IN = {
    "valkey": _VALKEY,
    "valkeys": _VALKEY,
    "redis": _VALKEY,
    "rediss": _VALKEY,
    "s3": _BuiltIn("s3", "S3Backend", library="obstore"),
    "mooncake": _BuiltIn("mooncake", "MooncakeBackend", library="mooncake"),
}
# These are the options that each backend takes in its URL's query, with their defaults. Valkey's
# backend passes any further options on to its library.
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
# An option or an environment variable counts as secret if its name contains one of these words.
_SECRET_OPTION_WORDS = ("auth", "key", "pass", "secret", "token")
_SECRET_VARIABLE_WORDS = ("PASSWORD", "SECRET", "TOKEN", "CLI_AUTH")


class Throttled(OSError):
    """The other system works, but asks for fewer requests. That is no outage."""


class RemoteTier(Protocol):
    """A backend, which keeps byte strings by name on another system.

    UCM calls the methods from several threads at once. They block, and may raise anything on
    failure. UCM adds the deadlines and checksums.

    A backend may also have these methods:

    - `starts(prefix, size)` yields the name and the first `size` bytes of each value whose name has
      the prefix. `ucm clear` needs it.
    - `read_into(name, slot)` reads a value without a second buffer. It returns the value's size, 0
      if the name is not there, or more than `len(slot)` if the value is too long.
    - `read_clock()` returns the other system's time in seconds since 1970.

    The last two are not public, and are meant for the built-in backends.
    """

    probes: int  # How many names one call of `sizes` can cheaply take.

    def __init__(self, url: str, timeout: float) -> None:
        """Connect. No call should wait longer than `timeout` seconds for a sign of life."""

    def sizes(self, names: Sequence[str]) -> Sequence[int]:
        """Return each value's size in bytes, or 0 for a name that is not there.

        If none of the names is there, this should take only one round trip.
        """

    def read(self, name: str) -> bytes | memoryview | None:
        """Return the value in any kind of buffer, or None if the name is not there."""

    def write(self, name: str, value: memoryview) -> None:
        """Replace the value atomically. The buffer must not be used after the call."""

    def delete(self, names: Sequence[str]) -> None:
        """Delete the names that are there. UCM never evicts: the other system must do that."""


def find_tier(url: str) -> EntryPoint:
    """Return the entry point of the backend for a URL, without importing that backend.

    Raises ValueError if no backend serves the URL, its library is missing, or an option is wrong.
    """
    scheme = urlsplit(url).scheme
    plugins = {entry.name: entry for entry in entry_points(group=GROUP)}
    if scheme in plugins:
        return plugins[scheme]
    if scheme not in _BUILT_IN:
        raise ValueError(f"its scheme is none of {', '.join(sorted({*_BUILT_IN, *plugins}))}")
    module, class_name, library = _BUILT_IN[scheme]
    if not find_spec(library):
        raise ValueError(f"{scheme}:// needs: pip install 'unified-cache-manager[{module}]'")
    options(url, module)  # This raises now for an option that the backend would refuse later.
    return EntryPoint(scheme, f"{__name__}.{module}:{class_name}", GROUP)


def options(url: str, module: str) -> dict[str, str]:
    """Return a URL's options, checked and with the defaults of the backend `module`."""
    given = dict(parse_qsl(urlsplit(url).query))
    known = OPTIONS[module]
    for name, value in given.items():
        if name not in known and module != "valkey":
            raise ValueError(f"its option {name} is none of {', '.join(sorted(known))}")
        if known.get(name, "").isdecimal() and not value.isdecimal():
            raise ValueError(f"its option {name} must be a whole number")
    return known | given


def public(url: str) -> str:
    """Return a URL as logs may show it: without the user, the password and the options."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


@contextmanager
def failures_as(kind: type[Exception], url: str) -> Iterator[None]:
    """Turn any error of the backend at `url` into a `kind` whose message has no secrets."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - Each library has errors of its own.
        cause = redact(" ".join(str(error).split()), url) or "it does not answer"
        raise kind(f"{public(url)}: {cause:.400}") from None


def secrets_in(url: str) -> list[str]:
    """Return a URL's password, encoded and decoded, and the options whose names suggest secrets."""
    parts = urlsplit(url)
    found = []
    if parts.password:
        found += [parts.password, unquote(parts.password)]
    for name, value in parse_qsl(parts.query):
        if any(word in name.lower() for word in _SECRET_OPTION_WORDS):
            found.append(value)
    return found


def redact(text: str, url: str) -> str:
    """Hide the secrets of the URL and of the environment, which a library's error may repeat."""
    hidden = secrets_in(url)
    for name, value in os.environ.items():
        if len(value) > 3 and any(word in name for word in _SECRET_VARIABLE_WORDS):
            hidden.append(value)
    # The longest go first, because one secret may contain another.
    for secret in sorted(hidden, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
