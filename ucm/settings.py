"""Reads UCM's settings as people type them. docs/settings.md describes each one.

`read_settings` merges the sources, and `PARSERS` at the end has the function that reads each value.
Such a function raises ValueError with the cause, to which `_parse` adds the setting's name.
"""

import difflib
import ipaddress
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ucm import typed_paths
from ucm.setting_hints import LMCACHE_NESTED_KEY, MISSPELLING_CUTOFF, explain_unknown
from ucm.terminal import printable

MIB = 1 << 20
MAX_FILE_BYTES = 64 << 10
MAX_TEXT = 1024
MAX_SOCKET_PATH = 100  # Linux allows 107 bytes, and a second socket adds to the name.
MAX_UNKNOWN_KEYS = 20  # One error names at most this many.

_TIME_UNITS: dict[str, Fraction | int] = {
    "ms": Fraction(1, 1000),
    **dict.fromkeys(["", "s", "sec", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}


class SettingError(ValueError):
    """A setting cannot be used. The message names it and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))  # The message may repeat the user's text.


class NoDefaultFolder(OSError):
    """The environment names no folder that UCM could use by default."""


@dataclass(frozen=True)
class Settings:
    """All settings, with sizes in bytes and times in seconds.

    None stands for a default that depends on the host or its devices.
    """

    cpu_size: int | None = None
    disk_path: tuple[str, ...] | None = None
    disk_size: int | None = None
    chunk_tokens: int = 256
    checkpoint_tokens: int = 4096
    load_timeout: float = 10.0
    sync_load_budget: float | None = None
    namespace: str = ""
    model_id: str = ""
    server: str = ""
    remote_url: str = field(default="", repr=False)  # The URL may hold a password.
    peer_directory: str = field(default="", repr=False)  # So may this one.
    peer_address: str = ""
    max_age: float = 0.0
    pin_size: int = 0
    max_pin_time: float = 3600.0
    trace_path: str = ""
    trace_size: int = 1 << 30
    request_log: str = ""
    request_log_size: int = 256 * MIB
    audit_rate: float = 0.0
    earlier_generation: str = ""
    key_file: str = ""
    tenant_share: float = 0.0
    disk_writes_per_day: int = 0
    compression: str = "auto"


def read_settings(given: Mapping[str, object], environ: Mapping[str, str] = os.environ) -> Settings:
    """Merge `given`, the UCM_* variables and the config file, in that order of precedence."""
    values = _parse(_variables(environ), "environment variable UCM_{KEY}")
    values |= _parse(given, "setting {key}")
    path = values.pop("config_file", None)
    if path:
        raw = read_yaml(path, "config_file", _load_flat)
        from_file = _parse(raw, "setting {key} in config_file")
        if "config_file" in from_file:
            raise SettingError(f"UCM setting config_file: {path} names another config_file")
        values = from_file | values
    return Settings(**values)


def format_size(size: int) -> str:
    """A number of bytes as text, such as `1.5 GiB`."""
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> power:
            return f"{round(size / (1 << power), 1):g} {unit}"
    return f"{size} B"


def cache_home() -> Path:
    """UCM's default folder. Its path gets the checks of a `disk_path` that somebody has typed."""
    variable = "XDG_CACHE_HOME" if os.environ.get("XDG_CACHE_HOME") else "HOME"
    text = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    if text.startswith("~"):
        raise NoDefaultFolder("the home folder is unknown")
    if typed_paths.holds_chunks(os.path.join(text, "ucm")):
        return Path(os.path.abspath(text), "ucm")
    try:
        (folder,) = _paths(text)
    except ValueError:
        raise NoDefaultFolder(f"{variable} does not name one folder: {text!r:.80}") from None
    return Path(folder, "ucm")


def _parse(raw: Mapping[str, object], source: str) -> dict[str, Any]:
    """Parse the values of one source. `source` is a template for a setting's name in an error."""
    values: dict[str, Any] = {}
    keys = [str(typed).strip().lower().replace("-", "_")[:80] for typed in raw]
    _refuse_unknown(keys, source)
    for key, value in zip(keys, raw.values(), strict=True):
        name = "UCM " + source.format(key=key, KEY=key.upper())
        if key in values:
            raise SettingError(f"{name} is given twice")
        if value is not None and value != "":
            try:
                values[key] = PARSERS[key](value)
            except ValueError as error:
                raise SettingError(f"{name}: {error}") from None
    return values


def _refuse_unknown(keys: list[str], source: str) -> None:
    """Name all unknown keys at once, so that a file from elsewhere can be mended in one go."""
    unknown = [key for key in keys if key not in PARSERS]
    if not unknown:
        return
    first, *others = unknown[:MAX_UNKNOWN_KEYS]
    name = source.format(key=first, KEY=first.upper())
    sentences = [f"UCM {name} {explain_unknown(first, PARSERS)}"]
    sentences += [f"{key} {explain_unknown(key, PARSERS)}" for key in others]
    raise SettingError(". ".join(sentences))


def _variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that name a setting or misspell one, by the setting's key.

    The others that start with UCM_ are ignored, because UCX and Kubernetes set some.
    """
    found = {}
    for name, value in environ.items():
        if name.startswith("UCM_"):
            key = name.removeprefix("UCM_").lower()
            if difflib.get_close_matches(key, PARSERS, cutoff=MISSPELLING_CUTOFF):
                found[key] = value
    return found


def read_yaml(path: object, key: str, load: Callable[[str], dict[Any, Any]]) -> dict[Any, Any]:
    """Read the YAML or JSON file at `path`, and return what `load` makes of its text.

    `key` is the setting that named the file. Every failure is a SettingError that names it.
    """
    import yaml  # Few need it, and `ucm bench kernels` must run where it is not installed.

    try:
        with open(_path(path), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"is larger than {format_size(MAX_FILE_BYTES)}")
        text = data.decode(json.detect_encoding(data))
        if text.lstrip().startswith("{"):
            text = text.replace("\t", " ")  # JSON may be indented with tabs, which PyYAML refuses.
        return load(text)
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        cause = str(error)
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            # PyYAML's own message would quote the line, which may hold a password.
            cause = f"line {error.problem_mark.line + 1}: {error.problem}"
        raise SettingError(f"UCM setting {key}: {path}: {cause}") from None


def _load_flat(text: str) -> dict[str, Any]:
    """Read `key: value` lines, and leave each value as text or as a list of texts.

    YAML's own types would turn `namespace: 1.10` into 1.1, and `no` into false.
    """
    import yaml

    root = yaml.compose(text, yaml.SafeLoader)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("must hold `key: value` lines")
    values: dict[str, Any] = {}
    for key, node in root.value:
        name = str(_scalar(key))
        if name in values:
            raise ValueError(f"sets {name} twice")
        if name == LMCACHE_NESTED_KEY:
            values[name] = None  # `_parse` refuses it with advice, along with the file's others.
        elif isinstance(node, yaml.SequenceNode):
            values[name] = [_scalar(item) for item in node.value]
        else:
            values[name] = _scalar(node)
    return values


def _scalar(node: Any) -> str | None:
    if node.id != "scalar":
        raise ValueError(f"line {node.start_mark.line + 1} is nested, but settings are flat")
    return None if node.tag.endswith(":null") else str(node.value)


def _quantity(value: object, example: str) -> tuple[Fraction, str]:
    """Split text such as `1.5 GiB` into its number and its unit, which is put in lower case."""
    text = _text(value).strip()
    match = re.fullmatch(r"(\d+(?:_\d{3})*(?:\.\d*)?(?:e\+?\d\d?)?|\.\d+)\s*([a-z]*)", text.lower())
    if not match:
        raise ValueError(f"cannot read {text[:80]!r}; write it like {example}")
    return Fraction(match[1].replace("_", "")), match[2]


def parse_bytes(value: object) -> int:
    """Read a number of bytes, such as `4096` or `128KiB`."""
    number, unit = _quantity(value, '"8GiB" or "500 MB"')
    if unit not in ("", "b", "bytes"):
        match = re.fullmatch(r"(?P<prefix>[kmgtp])(?P<binary>i?)b?", unit)
        if not match:
            raise ValueError(f"{unit!r} is no unit of size; use MB, GB, TB, MiB, GiB or TiB")
        base = 1024 if match["binary"] else 1000
        number *= base ** ("kmgtp".index(match["prefix"]) + 1)
    return math.floor(number)


def _size(value: object) -> int:
    number, unit = _quantity(value, '"8GiB" or "500 MB"')
    if not unit and 0 < number < MIB:
        raise ValueError(f'{value} would be bytes; add a unit, such as "{value}GiB"')
    size = parse_bytes(value)
    if (number and size < MIB) or size > 1 << 60:
        raise ValueError(f"{value} is not between 1 MiB and 1 EiB")
    return size


def _pool_size(value: object) -> int:
    size = _size(value)
    if not size:
        raise ValueError("cannot be 0, because every load and save passes through this memory")
    return size


def _tokens(value: object) -> int:
    number, unit = _quantity(value, "256")
    if unit or number.denominator != 1 or not 1 <= number <= 1 << 20:
        raise ValueError(f"{value!r} is not a whole number from 1 to {1 << 20}")
    return int(number)


def parse_time(value: object) -> float:
    """Read a duration such as `500ms` or `7d`, and return it in seconds."""
    number, unit = _quantity(value, '10, "500ms", "30min", "12h" or "7d"')
    if unit not in _TIME_UNITS:
        raise ValueError(f"{unit!r} is no unit of time; use ms, s, min, h or d")
    seconds = number * _TIME_UNITS[unit]
    if seconds > 3650 * _TIME_UNITS["d"]:
        raise ValueError(f"{value!r} is more than ten years")
    return float(seconds)


def _timeout(value: object) -> float:
    seconds = parse_time(value)
    if not 0.01 <= seconds <= 600:
        raise ValueError(f"{value!r} is not a time from 10ms to 600s")
    return seconds


def _step_budget(value: object) -> float:
    seconds = parse_time(value)
    if seconds > 1:
        raise ValueError(f'{value!r} would stall a step for over 1s; write it like "5ms"')
    return seconds


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()  # A file or a variable would spell it like this.
    if not isinstance(value, str | int | float | os.PathLike):
        raise ValueError(f"must be text or a number, not a {type(value).__name__}")
    # The codec refuses a lone surrogate. It reads a pair, as JSON escapes an emoji, as one letter.
    with suppress(UnicodeDecodeError):
        text = str(value).encode("utf-16", "surrogatepass").decode("utf-16")
        if len(text) <= MAX_TEXT and "\0" not in text:
            return text
    raise ValueError(f"must be valid text of at most {MAX_TEXT} characters")


def _path(value: object) -> str:
    text = _text(value).strip() if isinstance(value, str | os.PathLike) else ""
    if not text:
        raise ValueError(f"must be a path, not {value!r:.80}")
    if "://" in text:
        raise ValueError("must be a path, not a URL")
    text = os.path.expanduser(text)
    if text.startswith("~"):
        raise ValueError(f"the home folder in {text} is unknown")
    return os.path.abspath(text)


def _paths(value: object) -> tuple[str, ...]:
    if isinstance(value, str | bool):
        text = _text(value)
        if "://" not in text:  # A URL is left to `_path`, which says what is wrong with it.
            value = typed_paths.folders(text)
    items = value if isinstance(value, list | tuple) else [value]
    paths = tuple(map(_path, items))
    if not 1 <= len(paths) <= 64 or len(set(paths)) < len(paths):
        raise ValueError("must be one folder, or a list of up to 64 different ones")
    return paths


def _file(value: object) -> str:
    if isinstance(value, str | bool):
        text = _text(value).strip()
        if typed_paths.SWITCH.fullmatch(text):
            raise ValueError(f"takes a file's path, not {text!r}. To turn it off, leave it out")
    return _path(value)


def parse_fraction(value: object) -> float:
    """Read a fraction from 0 to 1, which is written like `0.01` or `1%`."""
    text = _text(value).strip()
    try:
        fraction = float(text.removesuffix("%"))
    except ValueError:
        fraction = math.nan
    if text.endswith("%"):
        fraction /= 100
    if not 0 <= fraction <= 1:
        raise ValueError(f'{text!r:.80} is no fraction from 0 to 1; write it like 0.01 or "1%"')
    return fraction


def _key_file(value: object) -> str:
    """Read a key file's path. Somebody may give the key itself, so no error repeats a key."""
    text = _text(value) if isinstance(value, str) else str(value)
    looks_like_a_key = re.search("[0-9a-fA-F]{32}", text)
    if looks_like_a_key and not os.path.exists(os.path.expanduser(text.strip())):
        raise ValueError("takes the path of a file that is there, and not a key")
    return _file(value)


def _tenant_share(value: object) -> float:
    share = parse_fraction(value)
    if 0 < share < 0.01:
        raise ValueError(f'{value!r} is less than 1%; write it like "50%"')
    return share


def _compression(value: object) -> str:
    """Read `auto`, `on` or `off`. A YAML parser may have turned the last two into booleans."""
    text = _text(value).strip().lower()
    if text in ("on", "true", "yes", "1"):
        return "on"
    if text in ("off", "false", "no", "0"):
        return "off"
    if text != "auto":
        raise ValueError(f"{text!r:.80} is none of auto, on and off")
    return text


def parse_generation(value: object) -> str:
    """Read the name of a generation, which is eight hex digits."""
    name = _text(value).strip().lower()
    if not re.fullmatch("[0-9a-f]{8}", name):
        raise ValueError(f"{name!r:.80} is not eight hex digits as text, as `ucm ls` shows them")
    return name


def _socket(value: object) -> str:
    if isinstance(value, str):
        value = re.sub("^(unix|ipc)://", "", value)
    path = _path(value)
    if len(os.fsencode(path)) > MAX_SOCKET_PATH:
        raise ValueError(f"a socket's path may have {MAX_SOCKET_PATH} bytes, and {path} has more")
    return path


def _url(value: object) -> str:
    """Read a URL, and put its scheme in lower case. No error repeats it: it may hold a password."""
    url = _text(value).strip()
    with suppress(ValueError):
        parsed = urlsplit(url)
        # A password with a raw `/`, `#` or `?` ends the host early, so that its `@` comes later.
        stray_password = "@" in parsed.path + parsed.fragment + parsed.query
        if "://" in url and parsed.scheme and parsed.port != 0 and not stray_password:
            return parsed.scheme + url[len(parsed.scheme) :]
    raise ValueError("must be a URL such as valkey://host:6379, with a password percent-encoded")


def _peer_address(value: object) -> str:
    """Read the IP address at which other hosts reach this one."""
    text = _text(value).strip()
    try:
        address = ipaddress.ip_address(text.removeprefix("[").removesuffix("]"))
    except ValueError:
        raise ValueError(f"{text!r:.80} is no IP address; write it without a port") from None
    if address.is_unspecified:
        raise ValueError(f"must be the one address at which peers reach this host, not {address}")
    return str(address)


PARSERS: dict[str, Callable[[object], object]] = {
    "cpu_size": _pool_size,
    "disk_path": _paths,
    "disk_size": _size,
    "remote_url": _url,
    "peer_directory": _url,
    "peer_address": _peer_address,
    "max_age": parse_time,
    "pin_size": _size,
    "max_pin_time": parse_time,
    "key_file": _key_file,
    "tenant_share": _tenant_share,
    "disk_writes_per_day": _size,
    "compression": _compression,
    "server": _socket,
    "chunk_tokens": _tokens,
    "checkpoint_tokens": _tokens,
    "load_timeout": _timeout,
    "sync_load_budget": _step_budget,
    "namespace": _text,
    "model_id": _text,
    "trace_path": _file,
    "trace_size": _size,
    "request_log": _file,
    "request_log_size": _size,
    "audit_rate": parse_fraction,
    "earlier_generation": parse_generation,
    "config_file": _path,
}
