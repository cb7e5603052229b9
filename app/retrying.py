"""When the producers' client sends a request again."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

import aiohttp

from app.tasks import reconnect_delays
from app.transport import NEVER_LEFT, Refused

_NOT_NOW = (429, 502, 503, 504)
_NOT_OUR_WEB = (aiohttp.ClientSSLError, aiohttp.ServerFingerprintMismatch, aiohttp.InvalidURL)


async def retrying(
    send: Callable[[], Awaitable[bytes]], for_s: float, repeatable: bool, safe_for_s: float
) -> bytes:
    """Goes on for `for_s` after the first failure, and then raises the last.

    What is not `repeatable` is sent again only if it never left, and nothing is once
    `safe_for_s` has passed since the first try.
    """
    began, give_up_at, delays = time.time(), math.inf, None
    while True:
        try:
            return await send()
        except (Refused, aiohttp.ClientError, OSError) as error:
            delays = delays or reconnect_delays(5)
            give_up_at = min(give_up_at, time.monotonic() + for_s)
            asked_s = error.retry_after_s if isinstance(error, Refused) else 0
            left_s = give_up_at - time.monotonic()
            if left_s <= asked_s or not _may_pass(error, repeatable):
                raise
            await asyncio.sleep(min(asked_s + next(delays), left_s))
            # By the wall clock, which also runs while a laptop sleeps.
            if time.time() > began + safe_for_s:
                raise


def _may_pass(error: Exception, repeatable: bool) -> bool:
    if isinstance(error, Refused):
        return repeatable and error.status in _NOT_NOW
    return not isinstance(error, _NOT_OUR_WEB) and (repeatable or isinstance(error, NEVER_LEFT))
