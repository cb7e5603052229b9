"""A small table that every request needs, kept in memory so that no request pays a query for it."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable

from app.queue.database import DATABASE_ERRORS
from app.tasks import wait_for
from app.web.hints import Hints

READ_EVERY_S = 1
TRUSTED_FOR_S = 1.5  # So a change holds on every web by then, even if its hint is lost.


class Mirror[T]:
    def __init__(self, read: Callable[[], Awaitable[T]], empty: T, hints: Hints) -> None:
        self.value, self._read = empty, read
        self._read_at = self._hinted_at = -math.inf
        self._reading: asyncio.Task[None] | None = None
        self._hinted = asyncio.Event()
        hints.on("access", self._distrust)

    @property
    def is_fresh(self) -> bool:
        return self._hinted_at < self._read_at > time.monotonic() - TRUSTED_FOR_S

    async def current(self, max_age_s: float = TRUSTED_FOR_S) -> T:
        """Raises if the copy is too old and the database is away. Callers share one query."""
        wanted = max(time.monotonic() - max_age_s, self._hinted_at)
        while self._read_at <= wanted:
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(self._read_now(), name="mirror")
                self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.shield(self._reading)
        return self.value

    async def follow_forever(self) -> None:
        try:
            while True:
                self._hinted.clear()
                with contextlib.suppress(*DATABASE_ERRORS):
                    await self.current(0)
                await wait_for(self._hinted, READ_EVERY_S)
        finally:
            if self._reading:
                self._reading.cancel()

    async def _read_now(self) -> None:
        started = time.monotonic()
        self.value, self._read_at = await self._read(), started

    def _distrust(self, _: str | None) -> None:
        self._hinted_at = time.monotonic()
        self._hinted.set()
