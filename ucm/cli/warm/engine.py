"""Calls a running vLLM through its HTTP API."""

import http.client
import json
import re
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import urlsplit

from ucm.settings import SettingError

MAX_REPLY_BYTES = 256 << 20
MAX_ERROR_CHARS = 300

# People copy an engine's URL with any of these at its end.
_API_PATH = re.compile(r"(/v1(/chat/completions|/completions|/models)?)?/*$")


class ApiError(OSError):
    """The engine cannot be reached, or has refused a request."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status  # The HTTP status, or 0 if there was none.


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would send the API key on to wherever a redirect points."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class EngineApi:
    """The engine at `url`. Several threads may use it at once."""

    def __init__(self, url: str, api_key: str, timeout: float) -> None:
        self.url = _base_url(url)
        self._timeout = timeout
        self._opener = urllib.request.build_opener(_NoRedirects)
        self._headers = {"Content-Type": "application/json"}
        api_key = api_key.strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise SettingError("the API key has characters that no header can carry")
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def list_models(self) -> list[str]:
        """The names that the engine serves. Its base model comes first, and then its adapters."""
        match self.call("/v1/models"):
            case {"data": [{"id": str()}, *_] as models}:
                return [str(model.get("id")) for model in models if isinstance(model, dict)]
        raise ApiError(f"{self.url} serves no model")

    def call(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Send a POST if there is a `body`, and else a GET. Returns the reply's JSON object."""
        url = self.url + path
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, data, self._headers)
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                text = response.read(MAX_REPLY_BYTES)
        except urllib.error.HTTPError as error:
            with error:
                raise ApiError(f"{url} answers {_describe(error)}", error.code) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ApiError(f"no answer from {url}: {getattr(error, 'reason', error)}") from None
        reply = _parse(text)
        if not isinstance(reply, dict):
            raise ApiError(f"{url} answers with no JSON object; is that vLLM's port?")
        return reply


def _base_url(text: str) -> str:
    """Return the URL before `/v1`. No error repeats `text`, which may hold a password."""
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable or parts.query or "@" in text:
        raise SettingError("--url: write it like http://localhost:8000; a key goes in --api-key")
    return f"{parts.scheme}://{parts.netloc}{_API_PATH.sub('', parts.path)}"


def _describe(error: urllib.error.HTTPError) -> str:
    if error.code in (401, 403):
        return f"{error.code}: give the engine's key in VLLM_API_KEY, or with --api-key"
    if error.headers.get("Location"):
        return f"{error.code}: it has moved to {error.headers['Location']:.{MAX_ERROR_CHARS}}"
    match _parse(error.read(1 << 20)):
        case {"error": {"message": str(message)}} | {"message": str(message)}:
            return f"{error.code}: {message:.{MAX_ERROR_CHARS}}"
    return f"{error.code}: {error.reason}"


def _parse(text: bytes) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
