"""Checks of the way to the web, through whatever proxy is on it."""

import time
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass

import aiohttp
import msgspec
from yarl import URL

from app import protocol
from app.doctor.findings import Finding, failed, ok, skipped, warning
from app.link_errors import CERTIFICATE_FIX, cause_of
from app.protocol import CheckAnswer, CheckRequest
from app.transport import Refused, Transport

ANSWER_WITHIN_S = 10
_TROUBLE = (Refused, aiohttp.ClientError, OSError, msgspec.DecodeError)


@dataclass
class LinkChecks:
    transport: Transport
    poll_s: float
    definitions: Mapping[str, str]
    cluster: str | None = None  # That of the database which the web should be on.

    async def run(self) -> AsyncIterator[Finding]:
        try:
            found = await self._ask(CheckRequest(dict(self.definitions)))
        except _TROUBLE as error:
            yield self._no_way_in(error)
            return
        yield self._who_answered(found)
        for finding in _drift(found) if self.definitions else ():  # None, if they did not load.
            yield finding
        yield await self._large_body()
        if found.signed_url:
            yield await self._bucket(found.signed_url)
        yield await self._long_poll()

    async def _ask(self, request: CheckRequest) -> CheckAnswer:
        content = await self.transport.request(
            "POST", "/worker/check", request, silence_s=request.wait + ANSWER_WITHIN_S
        )
        return msgspec.json.decode(content, type=CheckAnswer)

    def _no_way_in(self, error: Exception) -> Finding:
        url = self.transport.base_url
        match error:
            case Refused(code="https_required"):
                return failed("proxy", "the web does not see the request as HTTPS", error.message)
            case Refused(code="unauthorized" | "forbidden"):
                fix = "set WORKER_TOKEN to the web's; if that has changed, restart the web"
                return failed("token", f"{url} refuses it: {error.message.partition(';')[0]}", fix)
            case Refused(code="not_found"):
                fix = "check the path in WEB_API_BASE, or upgrade the web"
                return failed("web", f"{url} has no route for this check", fix)
            case aiohttp.ClientConnectorCertificateError():
                fix = CERTIFICATE_FIX
            case Refused(status=502 | 503 | 504):
                fix = "start the web, and point the proxy at its HOST and PORT"
            case _:
                fix = "check WEB_API_BASE, and that the web and its proxy are running"
        return failed("web", f"{url}: {cause_of(error)}", fix)

    def _who_answered(self, found: CheckAnswer) -> Finding:
        url, (oldest, newest) = self.transport.base_url, found.protocols
        if not oldest <= protocol.VERSION <= newest:
            older = "the web" if newest < protocol.VERSION else "Towline here"
            detail = f"it speaks protocol {newest}, and this machine {protocol.VERSION}"
            return failed("web", detail, f"upgrade {older}")
        if self.cluster not in (None, found.cluster):
            fix = "check WEB_API_BASE and the proxy; if DATABASE_URL has changed, restart the web"
            return failed("web", f"{url} is a web on another database", fix)
        return ok("web", f"{url} answers, and takes the token")

    async def _large_body(self) -> Finding:
        size = f"{protocol.LARGE_BODY_BYTES // 10**6} MB"
        try:
            await self._ask(CheckRequest(padding="x" * protocol.LARGE_BODY_BYTES))
        except _TROUBLE as error:
            fix = "raise the proxy's limit on bodies (nginx: client_max_body_size 0)"
            detail = f"a body of {size} did not get through: {cause_of(error)}"
            return failed("uploads", detail, fix)
        return ok("uploads", f"a body of {size} gets through")

    async def _long_poll(self) -> Finding:
        if not self.poll_s:
            return skipped("long poll", "--poll-seconds is 0")
        started = time.monotonic()
        try:
            await self._ask(CheckRequest(wait=self.poll_s))
        except _TROUBLE as error:
            detail = f"cut after {time.monotonic() - started:.0f} s: {cause_of(error)}"
            fix = "let the proxy wait 30 s or more for an answer (nginx: proxy_read_timeout)"
            return failed("long poll", detail, fix)
        return ok("long poll", f"it lasted {self.poll_s:g} s")

    async def _bucket(self, signed_url: str) -> Finding:
        origin = URL(signed_url).origin()
        fix = (
            "on the web, set S3_WORKER_ENDPOINT_URL to the bucket's address as workers reach it; "
            "a proxy there must keep the Host header"
        )
        try:
            async with await self.transport.open(
                "GET", signed_url, {}, silence_s=ANSWER_WITHIN_S
            ) as response:
                if b"NoSuchKey" in await response.content.read(4096):
                    return ok("bucket", f"{origin} takes the web's signed URLs")
                cause = f"it answered {response.status} to a signed URL"
        except _TROUBLE as error:
            cause = cause_of(error)
        return failed("bucket", f"{origin}: {cause}", fix)


def _drift(found: CheckAnswer) -> Iterator[Finding]:
    fix = "give both the same job files and the same version of Towline, and restart them"
    if found.unknown:
        yield warning("definitions", f"the web does not know {', '.join(found.unknown)}", fix)
    if found.differing:
        yield warning("definitions", f"the web has another {', '.join(found.differing)}", fix)
    if not (found.unknown or found.differing):
        yield ok("definitions", "the web has the same")
