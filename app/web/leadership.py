"""Which web leads, and the timer that runs each chore."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from app.queue import upkeep
from app.queue.database import DATABASE_ERRORS, Database
from app.tasks import wait_for

log = logging.getLogger("towline.web")
SHORTEST_PAUSE_S = 0.01
Chore = Callable[[], Awaitable[float]]  # One bounded pass. It says when the next is due.


class Leadership:
    """`publish` tells SQL of this web's job files, and is told whether it leads."""

    def __init__(
        self, db: Database, lease_s: float, publish: Callable[[bool], Awaitable[None]]
    ) -> None:
        self._db, self._lease_s, self._publish = db, lease_s, publish
        self._candidate, self._leading = secrets.randbits(63), asyncio.Event()
        self._listening_since = self._looked_at = time.monotonic()

    @contextlib.asynccontextmanager
    async def taking_part(self) -> AsyncIterator[None]:
        """SQL knows this web's types before its first request; another leads once it has gone."""
        try:
            await self.elect()
            if not self._leading.is_set():
                await self._publish(False)
            yield
        finally:
            with contextlib.suppress(*DATABASE_ERRORS):
                await upkeep.lead(self._db, self._candidate, 0)

    async def elect(self) -> float:
        """The leader's job files decide. Two webs that both think they lead do no harm."""
        term_s = self._lease_s / 4
        if not await upkeep.lead(self._db, self._candidate, term_s):
            self._leading.clear()
        elif not self._leading.is_set():
            await self._publish(True)
            log.info("this web does the chores")
            self._leading.set()
        self.listening_for_s()
        return term_s / 3

    def listening_for_s(self) -> float:
        """For how long this process and its database could have heard a worker."""
        now = time.monotonic()
        if now - self._looked_at > self._lease_s / 3:
            self._listening_since = now
        self._looked_at = now
        return now - self._listening_since

    async def repeat(
        self,
        chore: Chore,
        wake: asyncio.Event | None = None,
        *,
        leader_only: bool = False,
    ) -> None:
        wake = wake or asyncio.Event()
        failing = False
        while True:
            if leader_only:
                await self._leading.wait()
            wake.clear()
            try:
                pause_s = await chore()
                failing = False
            except DATABASE_ERRORS as error:
                if not failing:
                    log.warning(
                        "the chore %s failed, and will keep trying: %r", chore.__name__, error
                    )
                pause_s, failing = 1, True
            await asyncio.sleep(SHORTEST_PAUSE_S)
            await wait_for(wake, pause_s - SHORTEST_PAUSE_S)
