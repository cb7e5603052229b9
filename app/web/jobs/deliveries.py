"""One try at sending a message to its destination."""

import asyncio
import email.utils
import os
import time
from collections.abc import Mapping

import aiohttp
import msgspec
from msgspec import Raw

from app.addresses import is_exposed, web_address
from app.errors import StartupError
from app.jobs.sections import Destination
from app.limits import excerpt
from app.protocol import ClaimedJob, Report
from app.transport import CONNECT_TIMEOUT_S, NEVER_LEFT, proxy_for
from app.web.messages import Message
from app.web.signatures import secret, signatures, signing_keys

LONGEST_RETRY_AFTER_S = 86400
_STILL_FRESH_S = 120  # Receivers refuse a timestamp that is five minutes old.
_READ_BYTES = 16_384
_LONGEST_HEADER_BYTES = 256 * 1024  # A success that could not be read would be sent again.
_OURS = ("webhook-id", "webhook-timestamp", "webhook-signature", "content-length", "host")


_decode = msgspec.json.Decoder(Message).decode


class Sender:
    """One destination's. Neither its URL nor its headers, which may be secret, reach an error."""

    def __init__(
        self,
        name: str,
        destination: Destination,
        hook_keys: Mapping[str, list[bytes]],
        *,
        require_https: bool,
    ) -> None:
        where = f"[destinations.{name}]"
        self._destination, self._hook_keys = destination, hook_keys
        self._url = _url(destination, where, require_https)
        self._keys = signing_keys(destination.secret_env, where) if destination.secret_env else []
        self._headers = _headers(destination, where)
        self._session: aiohttp.ClientSession | None = None

    async def send(self, job: ClaimedJob) -> Report:
        attempt = job.job_id, job.token
        try:
            async with asyncio.timeout(job.timeout), self._post(_decode(job.payload)) as response:
                said = await _start_of(response)
        except (aiohttp.ClientError, OSError) as error:
            problem = _in_words(error, job.timeout)
            if self._destination.rerun or isinstance(error, NEVER_LEFT):
                return Report(*attempt, "failed", error=problem)
            return _unknown(job, problem)
        status = response.status
        if 200 <= status < 300:
            return Report(*attempt, "done", Raw(b'{"status":%d}' % status))
        problem = f"HTTP {status}"
        if 300 <= status < 400:
            problem += ": redirects are not followed; give the destination its final url"
        if self._destination.report_output and said:
            problem += f"\n{excerpt(said.decode(errors='replace'))}"
        if status in (502, 504) and not self._destination.rerun:  # A proxy lost the real answer.
            return _unknown(job, problem)
        delay_s = _retry_after_s(response.headers.get("Retry-After", ""))
        return Report(*attempt, "failed", error=problem, fatal=status == 410, delay=delay_s)

    def _post(self, message: Message) -> aiohttp.client._RequestContextManager:
        self._session = self._session or aiohttp.ClientSession(
            # A kept connection that turns out to be closed would leave an outcome unknown.
            connector=aiohttp.TCPConnector(limit=0, force_close=not self._destination.rerun),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=proxy_for(self._url),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S),
            auto_decompress=False,
            max_line_size=_LONGEST_HEADER_BYTES,
            max_field_size=_LONGEST_HEADER_BYTES,
        )
        content, now = message.content, int(time.time())
        headers = {"content-type": "application/json", "user-agent": "Towline"}
        headers |= message.headers | self._headers
        # A forwarded signature stays as it came while a receiver would take it, then is made anew.
        came_at = int(headers.get("webhook-timestamp", 0))
        timestamp = str(came_at if abs(now - came_at) < _STILL_FRESH_S else now)
        headers |= {"webhook-id": message.id, "webhook-timestamp": timestamp}
        if keys := self._hook_keys.get(message.signed_for or "", []) + self._keys:
            headers["webhook-signature"] = " ".join(
                signatures(keys, message.id, timestamp, content)
            )
        return self._session.post(self._url, data=content, headers=headers, allow_redirects=False)

    async def close(self) -> None:
        if self._session:
            await self._session.close()


async def _start_of(response: aiohttp.ClientResponse) -> bytes:
    """The status is the answer. A body that is slow or broken must not undo a success."""
    if response.content.is_eof():
        return response.content.read_nowait()[:_READ_BYTES] if response.status >= 300 else b""
    try:
        async with asyncio.timeout(0.1):
            return await response.content.read(_READ_BYTES)
    except aiohttp.ClientError, OSError:
        return b""


def _unknown(job: ClaimedJob, problem: str) -> Report:
    error = (
        f"outcome unknown: {problem}; the destination has rerun = false, so check whether it "
        "arrived before you replay it"
    )
    return Report(job.job_id, job.token, "failed", error=error, fatal=True)


def _in_words(error: Exception, timeout_s: float) -> str:
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return "cannot connect: its certificate is not trusted"
        case aiohttp.ClientSSLError():
            return "cannot connect: TLS failed"
        case aiohttp.ClientConnectorDNSError():
            return "cannot connect: its host's name is not known"
        case aiohttp.ClientConnectorError() if error.errno:
            return f"cannot connect: {os.strerror(error.errno)}"
        case aiohttp.ClientConnectorError() | aiohttp.ConnectionTimeoutError():
            return "cannot connect"
        case aiohttp.ClientResponseError():
            return "no answer: what came back is not HTTP"
        case TimeoutError():
            return f"no answer within {timeout_s:g} s"
    return f"no answer: {type(error).__name__}"


def _retry_after_s(text: str) -> float:
    """Seconds, or a date."""
    try:
        if text.isdecimal():
            wait_s = float(text)
        else:
            wait_s = email.utils.parsedate_to_datetime(text).timestamp() - time.time()
    except ValueError, OverflowError:
        return 0
    return min(max(wait_s, 0), LONGEST_RETRY_AFTER_S)


def _url(destination: Destination, where: str, require_https: bool) -> str:
    url = destination.url or secret(destination.url_env or "", where)
    if not web_address(url):
        raise StartupError(f"{where}: its url must be such as https://crm.example.com/hook")
    if require_https and is_exposed(url):
        raise StartupError(
            f"{where}: its url is plain http://, which would expose the messages; use https://, "
            "or set REQUIRE_HTTPS=false on a network that you trust"
        )
    return url


def _headers(destination: Destination, where: str) -> dict[str, str]:
    given = destination.headers | {
        header: secret(variable, where) for header, variable in destination.headers_env.items()
    }
    for header, value in given.items():
        if header.lower() in _OURS:
            raise StartupError(f"{where}: Towline sets the header {header} itself; remove it")
        if not value.isprintable():
            raise StartupError(f"{where}: the header {header} must be one line of text")
    return {header.lower(): value for header, value in given.items()}
