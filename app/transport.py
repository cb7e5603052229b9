"""JSON requests to the web role, for both the producers' client and the worker."""

import asyncio
import io
from collections.abc import Mapping
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec

from app.limits import MIB
from app.settings import is_loopback
from app.wire import ErrorBody

CONNECT_TIMEOUT_S = 10
SLOWEST_LINK_BYTES_PER_S = 10_000
_FITS_A_SOCKET_BYTES = 8192
_encode = msgspec.json.Encoder().encode


class Refused(Exception):
    """The web role, or a proxy before it, answered with an error."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(f"{status} {code}: {message}")
        self.status, self.code, self.message = status, code, message


def _proxy_for(url: str) -> str | None:
    """HTTPS_PROXY and its kin, read once. trust_env would send loopback through them too."""
    parts = urlsplit(url)
    if is_loopback(url) or proxy_bypass(parts.netloc):
        return None
    return getproxies().get(parts.scheme)


class Transport:
    def __init__(self, base_url: str, token: str) -> None:
        self.base_url = base_url.rstrip("/")
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=_proxy_for(base_url),
        )

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        silence_s: float,
        query: Mapping[str, str | float] | None = None,
    ) -> bytes:
        """Gives up after `silence_s` with no byte received; a slow link may take its time."""
        data = b"" if body is None else _encode(body)
        # aiohttp's own read timeout starts only once the body is sent, which may be never.
        patience_s = silence_s + len(data) / SLOWEST_LINK_BYTES_PER_S
        async with asyncio.timeout(patience_s if len(data) > _FITS_A_SOCKET_BYTES else None):
            response = await self._session.request(
                method,
                self.base_url + path,
                data=io.BytesIO(data) if len(data) > MIB else data,  # A stream goes in pieces.
                params=query,
                allow_redirects=False,  # A POST would become a GET, and could pass for a success.
                timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S, sock_read=patience_s),
            )
        async with response:
            content = await response.read()
        if response.status < 300:
            return content
        try:
            problem = msgspec.json.decode(content, type=ErrorBody).error
        except (msgspec.DecodeError, UnicodeError):
            message = f"{self.base_url} did not answer as Towline does ({response.reason})"
            raise Refused(response.status, "not_towline", message) from None
        raise Refused(response.status, problem.code, problem.message)

    async def close(self) -> None:
        await self._session.close()
