"""The worker's link to the web role."""

import logging
import time

import aiohttp
import msgspec

from app.errors import StartupError
from app.transport import Refused, Transport

log = logging.getLogger("towline.worker")


class LinkDown(Exception):
    """No usable answer came. The request may or may not have been carried out."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(str(cause) or type(cause).__name__)
        self.refusal = cause if isinstance(cause, Refused) else None


class Link:
    """Logs each outage once, however many requests it breaks."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._ever_answered = False
        self.is_down = False
        self.down_since: float | None = None  # Until the heartbeat has told the web of it.

    async def post[T](self, path: str, body: object, answer: type[T], silence_s: float) -> T:
        sent_at = time.monotonic()
        try:
            content = await self._transport.request("POST", path, body, silence_s=silence_s)
            decoded = msgspec.json.decode(content, type=answer)
        except (Refused, aiohttp.ClientError, OSError, msgspec.DecodeError, UnicodeError) as cause:
            # At the start the web's refusal means a wrong setting. Later there is work to protect.
            if not self._ever_answered and _is_final(cause):
                raise StartupError(
                    f"the web refused this worker: {cause}. Check WEB_API_BASE and WORKER_TOKEN"
                ) from None
            error = LinkDown(cause)
            if error.refusal and _is_about_the_request(error.refusal, path):
                raise error from cause
            if not self.is_down:
                log.warning("no answer from %s, still trying: %s", self._transport.base_url, error)
            self.is_down, self.down_since = True, self.down_since or sent_at
            raise error from cause
        if self.is_down:
            log.info("the web answers again")
        self._ever_answered, self.is_down = True, False
        return decoded


def _is_about_the_request(refusal: Refused, path: str) -> bool:
    """A refused report is told of on its job."""
    of_a_report = path == "/worker/reports" and refusal.status < 500
    return of_a_report or refusal.code in ("lease_lapsed", "store_unavailable")


def _is_final(error: Exception) -> bool:
    """A proxy's own 404 or 403 may last only as long as a deploy, so it doesn't count."""
    return isinstance(error, Refused) and error.status < 500 and error.code != "not_towline"
