"""Requests to the web role, for both the producers' client and the worker."""

import asyncio
import io
import re
from collections.abc import AsyncIterable, Mapping
from ssl import SSLContext, create_default_context
from typing import Literal
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec
from yarl import URL

from app.addresses import is_exposed, is_loopback
from app.limits import MIB
from app.settings import DOTENV_VALUES
from app.wire import ErrorBody, Problem

Trust = SSLContext | aiohttp.Fingerprint | Literal[True]  # True is the system's own.
CONNECT_TIMEOUT_S = 10
SLOWEST_LINK_BYTES_PER_S = 10_000
NEVER_LEFT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_FITS_A_SOCKET_BYTES = 8192
_encode = msgspec.json.Encoder().encode


class Refused(Exception):
    """The web role, or a proxy before it, answered with an error."""

    def __init__(self, status: int, code: str, message: str, *, from_store: bool = False) -> None:
        super().__init__(f"{status} {code}: {message}")
        self.status, self.code, self.message, self.from_store = status, code, message, from_store
        self.retry_after_s = 0


def refusal(response: aiohttp.ClientResponse, content: bytes) -> Refused:
    try:
        problem = msgspec.json.decode(content, type=ErrorBody).error
    except msgspec.DecodeError, UnicodeError:
        message = f"{response.url.origin()} did not answer as Towline does ({response.reason})"
        problem = Problem("not_towline", message)
    refused = Refused(response.status, problem.code, problem.message)
    if re.fullmatch("[0-9]{1,9}", seconds := response.headers.get("Retry-After", "")):
        refused.retry_after_s = int(seconds)
    return refused


def proxy_for(url: str) -> str | None:
    """HTTPS_PROXY and its kin. trust_env would send loopback through them too."""
    parts = urlsplit(url)
    if is_loopback(url) or proxy_bypass(parts.netloc):
        return None
    return getproxies().get(parts.scheme)


class Transport:
    def __init__(
        self,
        base_url: str,
        token: str,
        *,
        require_https: bool = True,
        headers: Mapping[str, str] | None = None,
        ssl: Trust = True,
    ) -> None:
        """`require_https` is for signed URLs: the caller has chosen `base_url` itself."""
        self.base_url = base_url.rstrip("/")
        self._require_https = require_https
        # aiohttp read the authorities when it was imported, which may have been before .env was.
        self._usual: Trust = create_default_context() if "SSL_CERT_FILE" in DOTENV_VALUES else True
        self._ssl = self._usual if ssl is True else ssl
        self._authorization = {**(headers or {}), "Authorization": f"Bearer {token}"}
        self._for_files: aiohttp.ClientSession | None = None
        self._session = aiohttp.ClientSession(
            headers={**self._authorization, "Content-Type": "application/json"},
            connector=aiohttp.TCPConnector(limit=0, ssl=self._ssl),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=proxy_for(base_url),
        )

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        silence_s: float,
        query: Mapping[str, str | float] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> bytes:
        """Gives up after `silence_s` with no byte received; a slow link may take its time.

        A body that is bytes goes as it is.
        """
        data = body if isinstance(body, bytes) else b"" if body is None else _encode(body)
        # aiohttp's own read timeout starts only once the body is sent, which may be never.
        patience_s = silence_s + len(data) / SLOWEST_LINK_BYTES_PER_S
        async with asyncio.timeout(patience_s if len(data) > _FITS_A_SOCKET_BYTES else None):
            response = await self._session.request(
                method,
                self.base_url + path,
                data=io.BytesIO(data) if len(data) > MIB else data,  # A stream goes in pieces.
                params=query,
                headers=headers,
                allow_redirects=False,  # A POST would become a GET, and could pass for a success.
                timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S, sock_read=patience_s),
            )
        async with response:
            content = await response.read()
        if response.status < 300:
            return content
        raise refusal(response, content)

    async def open(
        self,
        method: str,
        target: str,
        headers: Mapping[str, str],
        *,
        data: AsyncIterable[memoryview] | None = None,
        silence_s: float | None = None,
    ) -> aiohttp.ClientResponse:
        """A file's bytes, to or from a path on the web or a URL that it signed.

        The token goes to the web alone.
        """
        url = target
        if target.startswith("/"):
            url, headers = (
                str(URL(self.base_url)).rstrip("/") + target,
                {**headers, **self._authorization},
            )
        elif self._require_https and is_exposed(url):
            message = "the bucket's URL is plain http://; set S3_WORKER_ENDPOINT_URL on the web"
            raise Refused(426, "https_required", message, from_store=True)
        self._for_files = self._for_files or aiohttp.ClientSession(
            headers={"Accept-Encoding": "identity"},
            auto_decompress=False,
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return await self._for_files.request(
            method,
            URL(url, encoded=True),  # Any change to it would break its signature.
            headers=headers,
            data=data,
            proxy=proxy_for(url),
            ssl=self._ssl if target.startswith("/") else self._usual,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S, sock_read=silence_s),
        )

    async def close(self) -> None:
        await self._session.close()
        if self._for_files:
            await self._for_files.close()
