"""A connection to an OpenAI-compatible server."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Self
from urllib.parse import urlsplit

from patcher.errors import UserError
from patcher.extras import needs_analysis_extra
from patcher.lab.client.events import CompletionStream, StreamError, error_message
from patcher.lab.client.payloads import Payload
from patcher.lab.results import RequestResult

with needs_analysis_extra("talking to a server"):
    import aiohttp

_MAX_ERROR_BYTES = 65_536
_MAX_ERROR_CHARACTERS = 300
_READ_TIMEOUT_S = 30
_KEEP_ALIVE_S = 2  # Under vLLM's 5 s, so that no request goes out on a closing connection.
_OWN_HEADERS = ("authorization", "content-length", "content-type", "host", "transfer-encoding")


class Server:
    """Use as `async with Server(url) as server`. Redirects are never followed."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        timeout_s: float = 600,
        tenant_header: str | None = None,
    ) -> None:
        self.url = _base_url(url)
        self._api_key = (api_key or "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise UserError("the API key has characters that an HTTP header cannot carry")
        self._timeout_s = timeout_s
        if tenant_header in _OWN_HEADERS:
            raise UserError(f"--tenant-header: the request itself needs {tenant_header}")
        self.tenant_header = tenant_header

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            # A limit on connections would queue requests here, and close the loop.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(total=self._timeout_s),
            headers={"Authorization": f"Bearer {self._api_key}"} if self._api_key else {},
            # Compression would hold tokens back, and a sticky cookie pin all to one replica.
            skip_auto_headers=["Accept-Encoding"],
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def default_model(self) -> str:
        try:
            return str(json.loads(await self.read("/v1/models", "list"))["data"][0]["id"])
        except (ValueError, LookupError, TypeError) as error:
            url = f"{self.url}/v1/models"
            raise UserError(f"{url} lists no model; check the URL, or pass --model") from error

    async def read(self, path: str, verb: str = "read") -> str:
        url = self.url + path
        timeout_s = min(self._timeout_s, _READ_TIMEOUT_S)
        timeout = aiohttp.ClientTimeout(total=timeout_s)
        try:
            async with self._session.get(url, allow_redirects=False, timeout=timeout) as response:
                await _check_status(response)
                return (await response.read()).decode(errors="replace")
        except (StreamError, aiohttp.ClientError, OSError) as error:
            raise UserError(f"cannot {verb} {url}: {self._cause(error, timeout_s)}") from error

    async def stream(
        self, payload: Payload, result: RequestResult, clock: Callable[[], float]
    ) -> None:
        """Send one request, and fill in `result` on `clock`. A failure becomes its `error`."""
        stream, headers = CompletionStream(result), {"Content-Type": "application/json"}
        if self.tenant_header and result.tenant:
            headers[self.tenant_header] = result.tenant
        try:
            async with self._session.post(
                self.url + payload.path,
                data=payload.body,
                headers=headers,
                allow_redirects=False,
            ) as response:
                await _check_status(response)
                if response.content_type != "text/event-stream":
                    raise StreamError(f"the answer is {response.content_type}, not a stream")
                async for data in response.content.iter_any():
                    stream.feed(data, clock())
            stream.close(clock())
        except (StreamError, aiohttp.ClientError, OSError) as error:
            result.error, result.finish_s = self._cause(error, self._timeout_s), clock()
            is_overload = isinstance(error, StreamError) and error.is_overload
            result.refused = is_overload and not result.output_tokens

    def _cause(self, error: Exception, timeout_s: float) -> str:
        if isinstance(error, TimeoutError):
            return f"timed out after {timeout_s:g} s"
        if isinstance(error, aiohttp.ClientPayloadError):
            return "the stream broke"
        cause = str(error) or type(error).__name__
        if self._api_key:  # Some gateways echo a key that they refuse.
            cause = cause.replace(self._api_key, "[API key]")
        cause = cause[:_MAX_ERROR_CHARACTERS]
        return cause if cause.isprintable() else ascii(cause)[1:-1]


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status == 200:
        return
    text = (await response.content.read(_MAX_ERROR_BYTES)).decode(errors="replace")
    body: object = text or response.reason
    with suppress(ValueError, RecursionError):
        body = json.loads(text)
    hint = " (check the API key)" if response.status in (401, 403) else ""
    raise StreamError(f"HTTP {response.status}{hint}: {error_message(body)}", response.status)


def _base_url(url: str) -> str:
    problem = "the URL must look like http://HOST:PORT, with no query"
    try:
        parts = urlsplit(url)
        has_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError as error:
        raise UserError(problem) from error
    if not has_address or parts.query or parts.fragment:
        raise UserError(problem)
    if "@" in parts.netloc:
        raise UserError("the URL holds credentials; give an API key in the environment instead")
    base = parts.geturl().rstrip("/")
    for ending in ("/v1/chat/completions", "/v1/completions", "/v1"):
        if parts.path.rstrip("/").endswith(ending):
            return base.removesuffix(ending)
    return base
