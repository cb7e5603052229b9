"""Maintenance mode as one web process sees it: who gets in, and what stands still."""

import functools
import hashlib
import hmac
import logging
from collections.abc import Collection

from aiohttp import web

from app.access import SECRET_HEADER
from app.queue import maintenance
from app.queue.database import Database
from app.queue.maintenance import Down
from app.web.hints import Hints
from app.web.http import ApiError
from app.web.leadership import Chore
from app.web.mirror import READ_EVERY_S, Mirror

log = logging.getLogger("towline.web")
RETRY_AFTER_S = 30


def digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


class Maintenance(Mirror[Down | None]):
    def __init__(self, db: Database, hints: Hints) -> None:
        super().__init__(self._read_and_log, None, hints)
        self._db, self._hints = db, hints

    @property
    def is_surely_up(self) -> bool:
        """For the hot paths. If it is False, ask `current`."""
        return self.value is None and self.is_fresh

    async def check_producer(self, request: web.Request) -> None:
        if (down := await self.current()) is None:
            return
        message = "Towline is down for maintenance; try again later"
        if given := request.headers.get(SECRET_HEADER, "").strip():
            if hmac.compare_digest(digest(given), down.secret_sha256 or b""):
                return
            message = f"Towline is down for maintenance, and {SECRET_HEADER} is not its secret"
        raise ApiError(503, "maintenance", message, {"Retry-After": str(RETRY_AFTER_S)})

    async def let_run(self, request: web.Request, job_ids: Collection[int]) -> None:
        """Makes trials of a request's new jobs, if the secret is what let it in."""
        given = request.headers.get(SECRET_HEADER, "").strip()
        if self.value and given and digest(given) == self.value.secret_sha256:
            await maintenance.mark_trials(self._db, job_ids)
            self._hints.send("ready")

    async def held_among(self, queued_ids: set[int]) -> set[int]:
        if not await self.current():
            return set()
        return queued_ids - await maintenance.trials_among(self._db, list(queued_ids))

    def while_up(self, chore: Chore) -> Chore:
        @functools.wraps(chore)
        async def unless_down() -> float:
            return READ_EVERY_S if await self.current() else await chore()

        return unless_down

    async def _read_and_log(self) -> Down | None:
        down = await maintenance.read(self._db)
        if down and not self.value:
            log.warning("down for maintenance: nothing starts or is sent until `towline up`")
        elif self.value and not down:
            log.info("maintenance is over")
            self._hints.send("ready")
        return down
